"""Frozen image features from several layers of a backbone and, beside it, of a companion with no text tower."""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import timm
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from vlprompt import contents, files
from vlprompt.data.transforms import Transform
from vlprompt.errors import UserError, one_line
from vlprompt.model.backbone import Backbone
from vlprompt.model.behaviour import measure, noise
from vlprompt.model.catalog import TIMM, look_up
from vlprompt.model.features import Features
from vlprompt.model.image import Pool
from vlprompt.model.kernel import Block


class Reading(NamedTuple):
    """How middle layers are read."""

    twelfths: tuple[int, ...]  # of the tower's depth
    pool: Pool
    statistics: int  # how many `pool` gives of each channel
    reach: float  # of every kernel

    def layers(self, depth: int) -> list[int]:
        """Counted from 0. The last layer is never one: its output is the tower's."""
        return sorted({round(twelfths / 12 * depth) - 1 for twelfths in self.twelfths} & set(range(depth - 1)))

    def blocks(self, output_width: int, depth: int, width: int) -> list[Block]:
        middle = Block(self.statistics * width, False, self.reach)
        return [Block(output_width, True, self.reach), *(middle for _ in self.layers(depth))]


def _mean_and_deviation(patches: Tensor) -> Tensor:
    """Each token is normalised first, since a few have norms that would swamp the rest."""
    patches = F.layer_norm(patches, patches.shape[-1:])
    mean = patches.mean(1, keepdim=True)
    return torch.cat([mean[:, 0], (patches - mean).square().mean(1).sqrt()], dim=-1)


MEANS = Reading((3, 6, 9, 11), lambda patches: patches.mean(1), 1, 1.0)
TEXTURE = Reading((5, 7, 9, 11), _mean_and_deviation, 2, 2.5)


class LayeredFeatures:
    """
    Each tower's unit-norm output, then its pooled patch tokens after each middle layer. The backbone comes first.
    A backbone that is not a ViT gives only its output.

    companion: empty, or a ViT as timm:NAME. It sees the backbone's crop, in its own normalisation.
    """

    def __init__(self, clip: Backbone, companion: str = "", reading: Reading = MEANS) -> None:
        depth, width = clip.image.patch_shape
        self.clip, self.layers, self.pool = clip, reading.layers(depth), reading.pool
        self.blocks = reading.blocks(clip.width, depth, width)
        self.companion, self.companion_weights = None, ""
        if companion:
            self.companion_weights = weights = contents.digest(look_up(companion).weights())
            self.companion = model = _load_companion(companion, weights, clip.transform(photos=False).size, clip.device)
            self.companion_layers = reading.layers(len(model.blocks))
            self.blocks += reading.blocks(model.embed_dim, len(model.blocks), model.embed_dim)
            (mean, std), (new_mean, new_std) = (
                torch.tensor([given["mean"], given["std"]], device=clip.device)[..., None, None]
                for given in (clip.preprocessing, model.pretrained_cfg)
            )
            self.gain, self.shift = std / new_std, (mean - new_mean) / new_std

    def __call__(self, images: Tensor) -> Tensor:
        """[B, the blocks' widths in all] from images in the backbone's normalisation."""
        output, *middle = self.clip.image.with_middle(images, self.layers, self.pool)
        parts = [F.normalize(output, dim=-1), *middle]
        if self.companion is not None:
            images = images * self.gain + self.shift
            rows, middle = self.companion.forward_intermediates(images, self.companion_layers, output_fmt="NLC")
            parts += [F.normalize(self.companion.forward_head(rows), dim=-1), *map(self.pool, middle)]
        return torch.cat(parts, dim=-1)

    def cached(self, transform: Transform, workers: int) -> Features:
        return Features(self.clip, transform, workers, self, self._key)

    @cached_property
    def _key(self) -> str:
        """Knows the code by what it makes of one image: an edit that changes features changes it, and no other does."""
        image = noise(1, 3, *self.clip.transform(photos=False).size).to(self.clip.device)
        norm, *projections = measure(lambda: [self(image).cpu()])[0]
        return files.digest(self.companion_weights, f"{norm:.2e}", [f"{x / norm:.3f}" for x in projections])


@lru_cache(maxsize=1)
def _load_companion(name: str, digest: str, size: tuple[int, int], device: torch.device) -> Any:
    """Frozen, in float32, for images of that size. The weights' `digest` only keys the cache."""
    entry = look_up(name)
    if not entry.name.startswith(TIMM):
        raise UserError(f"A companion is a ViT of timm, such as {TIMM}vit_small_patch14_dinov2.lvd142m, not {name}.")
    overlay = None if "file" in entry.source else {"file": str(entry.weights())}  # so timm does not ask the hub
    try:
        with torch.random.fork_rng(devices=[]):
            model = timm.create_model(
                entry.architecture, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0, img_size=size
            )
    except Exception as error:  # timm and safetensors raise many kinds
        raise UserError(f"The companion {name} could not be loaded as a ViT: {one_line(error)}") from None
    if not isinstance(model, VisionTransformer):
        raise UserError(f"The companion {name} is not a plain ViT.")
    return model.eval().requires_grad_(False).to(device)
