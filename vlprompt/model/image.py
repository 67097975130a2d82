"""The image tower."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from open_clip.transformer import VisionTransformer
from timm.models import vision_transformer as timm_vit
from torch import Tensor

from vlprompt.errors import UserError
from vlprompt.model.layers import attention, run_layers
from vlprompt.model.products import linear
from vlprompt.model.prompts import Prompts, by_layer
from vlprompt.model.tower import Callback, Job, RowBudget, Tower

ROWS_OF_OTHER_TOWERS = 256  # what an image counts for in the row budget where the tower is not open_clip's ViT

Pool = Callable[[Tensor], Tensor]  # from patch tokens [B, N, W] to one row an image


class ImageTower(Tower):
    cpu_budget = RowBudget(2560, 8192)

    def __init__(self, visual: Any, *, half: bool, private: bool) -> None:
        # Any pooling but the class token's would take the prompts' rows in.
        self.promptable = type(visual) is VisionTransformer and visual.pool_type == "tok" and visual.attn_pool is None
        blocks = visual.transformer.resblocks if self.promptable else []
        super().__init__(blocks, next(visual.parameters()), half=half, private=private)
        self.visual = visual
        self.rows = len(visual.positional_embedding) if self.promptable else ROWS_OF_OTHER_TOWERS
        self.class_row = torch.zeros(1, dtype=torch.long, device=self.device)

    @property
    def width(self) -> int:
        if not self.promptable:
            raise UserError(
                "This method works inside the image tower, which needs a ViT read at its class token, such as "
                "ViT-B/16. With this backbone, use a method that prompts only the text, such as CoOp."
            )
        return self.visual.conv1.out_channels

    def __call__(self, images: Tensor, prompts: Prompts | None = None) -> Tensor:
        """Features [B, E], not normalised, of normalised images [B, 3, height, width]."""
        tensors = [] if prompts is None else [prompts.input.to(self.dtype), *prompts.deep_tensors(self.dtype)]
        if torch.compiler.is_exporting():  # chunks would fix the batch size
            return self._encode(images, *tensors)
        jobs = [Job(len(part) * self.rows, self._encode, [part, *tensors]) for part in self._chunks(images)]
        return torch.cat(self.bounded(jobs))

    @property
    def patch_shape(self) -> tuple[int, int]:
        """The depth and width of a plain ViT, open_clip's or timm's, however it is pooled. Zeros for other towers."""
        if type(self.visual) is VisionTransformer:
            return len(self.visual.transformer.resblocks), self.visual.conv1.out_channels
        trunk = getattr(self.visual, "trunk", None)
        return (len(trunk.blocks), trunk.embed_dim) if isinstance(trunk, timm_vit.VisionTransformer) else (0, 0)

    def with_middle(self, images: Tensor, layers: Sequence[int], pool: Pool) -> list[Tensor]:
        """Features [B, E], then the pooled patch tokens after each of `layers`, which do not include the last."""
        if torch.compiler.is_exporting():
            return self._with_middle(images, layers, pool)
        parts = [self._with_middle(part, layers, pool) for part in self._chunks(images)]
        return [torch.cat(outputs) for outputs in zip(*parts, strict=True)]

    def plain(self, images: Tensor, callback: Callback | None = None, rows: int = 0) -> Tensor:
        """
        The output [B, N, W] of every row, or of only the first `rows`. The class token's is the first, and `read`
        turns rows into features.
        """
        readout = torch.arange(rows, device=self.device) if rows else None
        return self.plain_layers(self._embed(images.to(self.dtype)), callback, causal=False, readout=readout)

    def read(self, rows: Tensor) -> Tensor:
        return (self.visual.ln_post(rows) @ self.visual.proj).float()

    def _chunks(self, images: Tensor) -> Sequence[Tensor]:
        return images.to(self.dtype).chunk(-(-len(images) * self.rows // self.budget.chunk))

    def _with_middle(self, images: Tensor, layers: Sequence[int], pool: Pool) -> list[Tensor]:
        if not layers:
            return [self._encode(images)]
        if not (self.promptable and self.fast):
            found = self.visual.forward_intermediates(images, list(layers), output_fmt="NLC")
            return [found["image_features"].float(), *(pool(x.float()) for x in found["image_intermediates"])]
        pooled = []

        def watch(layer: int, rows: Tensor) -> None:
            if layer in layers:
                pooled.append(pool(rows[:, 1:].float()))

        return [
            self.read(run_layers(self.blocks, self._embed(images), [], _attend, self.class_row, watch)[:, 0]),
            *pooled,
        ]

    def _encode(self, images: Tensor, *prompts: Tensor) -> Tensor:
        if not self.promptable:
            return self.visual(images).float()
        layers = by_layer(self.visual.ln_pre(prompts[0]), prompts[1:]) if prompts else []
        x = self._embed(images)
        if self.fast:  # attention ignores order, so prompts can stand first where the papers have them last
            return self.read(run_layers(self.blocks, x, layers, _attend, self.class_row)[:, 0])
        if layers:
            x = torch.cat([x, layers[0].query.expand(x.shape[0], -1, -1)], dim=1)
        return self.read(self.plain_layers(x, None, causal=False, readout=self.class_row)[:, 0])

    def _embed(self, images: Tensor) -> Tensor:
        """The stock convolution has a stride as large as its kernel, so it is one matrix product."""
        visual = self.visual
        height, width = visual.conv1.kernel_size
        patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5)
        x = linear(patches.flatten(3).flatten(1, 2), visual.conv1.weight.flatten(1), visual.conv1.bias)
        x = torch.cat([visual.class_embedding.expand(x.shape[0], 1, -1), x], dim=1)
        return visual.ln_pre(x + visual.positional_embedding)


def _attend(queries: Tensor, keys_values: Tensor, heads: int, last: bool) -> Tensor:
    return attention(queries, keys_values, heads)
