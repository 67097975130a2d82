"""
Image features, computed ahead of their use and cached on disk.

A matrix product's last bits depend on its row count. So features are computed and stored in whole, fixed blocks,
and a run gives the same bits whether it finds them in the cache or not.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import tee

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm
from yacs.config import CfgNode

from vlprompt import cache, files
from vlprompt.data.base import Datum
from vlprompt.data.loader import load_batches
from vlprompt.data.transforms import Transform, View
from vlprompt.errors import UserError
from vlprompt.model import tensor_cache
from vlprompt.model.backbone import Backbone

BLOCK = 50  # images


class Features:
    """
    Unit-norm features of the frozen image tower or, given `encode` and an `identity` that covers it, of a method's.

    held: features in memory, which `of` uses whatever block they came from.
    """

    def __init__(
        self,
        clip: Backbone,
        transform: Transform,
        workers: int = 0,
        encode: Callable[[Tensor], Tensor] | None = None,
        identity: str = "",
    ) -> None:
        self.device, self.transform, self.workers = clip.device, transform, workers
        self.encode = encode or (lambda images: F.normalize(clip.image(images), dim=-1))
        self.key = files.digest("images", clip.key, asdict(transform), identity)
        self.held: dict[View, Tensor] = {}

    def stream(self, blocks: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        """Each block's features in turn, while workers decode the blocks ahead that the cache lacks."""
        keyed = ((block, self._key(block)) for block in blocks)
        now, ahead = tee((block, key, cache.has(key)) for block, key in keyed)
        decoded = self._decode(block for block, _, stored in ahead if not stored)
        for block, key, stored in now:
            features = tensor_cache.get(key, self.device) if stored else None
            if features is None:  # if it was stored, it has since been trimmed or damaged
                with torch.no_grad():
                    features = self.encode(next(self._decode([block]) if stored else decoded))
                tensor_cache.put(key, features)
            yield features

    def of(self, items: Sequence[Datum], views: Sequence[View] | None = None) -> Tensor:
        """The features of `items`, or of a view of each, in their order."""
        views = views or [View(item.impath) for item in items]
        if all(view in self.held for view in views):
            return torch.stack([self.held[view] for view in views])
        blocks = class_blocks(items)
        stream = self.stream([views[i] for i in block] for block in blocks)
        features = torch.cat(list(tqdm(stream, "image features", len(blocks), leave=False, disable=None, delay=2)))
        return features[torch.tensor([i for block in blocks for i in block]).argsort()]

    def hold(self, items: Sequence[Datum]) -> None:
        """For a caller that will ask for many different subsets of `items`."""
        self.held.update(zip((View(item.impath) for item in items), self.of(items), strict=True))

    def _decode(self, blocks: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        return load_batches(blocks, self.transform, self.device, self.workers)

    def _key(self, block: Sequence[View]) -> str:
        return files.digest(self.key, [(files.stamp(view.path), view.seed) for view in block])


def class_blocks(items: Sequence[Datum]) -> list[list[int]]:
    """Blocks of indices that never mix classes, so that all classes, each half and subsets share them."""
    groups: dict[int, list[int]] = {}
    for index, item in enumerate(items):
        groups.setdefault(item.label, []).append(index)
    return [group[i : i + BLOCK] for group in groups.values() for i in range(0, len(group), BLOCK)]


def scoring_transform(clip: Backbone, options: CfgNode | None = None, *, photos: bool) -> Transform:
    """The backbone's own preprocessing, but for what the INPUT settings `options` say."""
    own, options = clip.preprocessing, options or CfgNode()
    size = (own["size"],) * 2 if isinstance(own["size"], int) else tuple(own["size"])
    if tuple(options.get("SIZE") or size) != size:
        raise UserError(f"INPUT.SIZE is {options.SIZE}, but {clip.name} takes {size}. Leave it out.")
    return Transform(
        size,
        options.get("INTERPOLATION") or own["interpolation"],
        tuple(options.get("PIXEL_MEAN") or own["mean"]),
        tuple(options.get("PIXEL_STD") or own["std"]),
        steps=() if own["resize_mode"] == "squash" else ("center_crop",),
        photos=photos,
    )


def augmented(transform: Transform, options: CfgNode) -> Transform:
    """`transform` with the training steps of the INPUT settings. `center_crop` stands for the test transform."""
    steps = set(options.TRANSFORMS) - {"normalize", "center_crop"}
    if "center_crop" in options.TRANSFORMS:
        steps |= set(transform.steps)
    scale = tuple(options.RRCROP_SCALE) if "random_resized_crop" in steps else transform.scale
    return replace(transform, steps=tuple(sorted(steps)), scale=scale)
