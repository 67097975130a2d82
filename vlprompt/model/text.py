"""The text tower."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vlprompt.model.layers import run_layers
from vlprompt.model.prompts import Prompts, by_layer
from vlprompt.model.tokens import Text
from vlprompt.model.tower import Callback, Job, RowBudget, Tower
from vlprompt.model.tree import Forest, Tree, plant


class TextTower(Tower):
    cpu_budget = RowBudget(2560, 2560)  # a step at 1,000 classes then fits in 3 GB

    def __init__(self, model: Any, pad: int, *, half: bool, private: bool) -> None:
        self.stock = stock = getattr(model, "text", model)
        super().__init__(stock.transformer.resblocks, stock.positional_embedding, half=half, private=private)
        self.pad, self.width = pad, stock.token_embedding.embedding_dim
        self.pool = stock.text_pool_type if stock is model else stock.pool_type
        self.causal = stock.attn_mask is not None
        # Padding cannot matter only if the tower is causal and is read at the end-of-text token.
        self.reads_padding = not (self.causal and self.pool in ("argmax", "eos"))
        self.fast = self.fast and not self.reads_padding

    def __call__(self, text: Text, prompts: Prompts | None = None) -> Tensor:
        """Features [C, E], not normalised; [G, C, E] if the prompts come in groups."""
        inputs = torch.empty(0, self.width, device=self.device) if prompts is None else prompts.input
        groups = (inputs if inputs.dim() == 3 else inputs[None]).to(self.dtype)
        if self.fast:
            deep = [] if prompts is None else prompts.deep_tensors(self.dtype)
            features = self._through_trees(text, groups, deep)
        else:
            features = torch.stack([self._through_padding(text, group) for group in groups])
        return features if inputs.dim() == 3 else features[0]

    def embed(self, tokens: list[int]) -> Tensor:
        """The embeddings [n, W] of tokens, to start prompts from."""
        return self.stock.token_embedding.weight[tokens].detach().float().cpu()

    def plain(self, text: Text, callback: Callback | None = None, inputs: Tensor | None = None) -> Tensor:
        """Every row's output [C, L, W], with `inputs` [n, W] in the slots. `read` turns rows into features."""
        if "padded" not in text.memo:
            length = len(self.stock.positional_embedding) if self.reads_padding else text.tokens.shape[1]
            padded = np.pad(text.tokens, ((0, 0), (0, length - text.tokens.shape[1])), constant_values=self.pad)
            text.memo["padded"] = torch.from_numpy(padded).to(self.device)
        tokens = text.memo["padded"]
        x = self.stock.token_embedding(tokens.clamp(min=0))
        if inputs is not None and len(inputs):
            slots = inputs.to(x.dtype).index_select(0, (-1 - tokens).clamp(min=0).flatten()).view_as(x)
            x = torch.where(tokens[..., None] < 0, slots, x)
        return self.plain_layers(x + self.stock.positional_embedding[: x.shape[1]], callback, causal=self.causal)

    def read(self, text: Text, outputs: Tensor, shift: int = 0) -> Tensor:
        """Features [C, E] from `plain`'s outputs. `shift` counts the rows inserted before the read-out row."""
        if "readout" not in text.memo:
            fixed = {"first": 0, "last": len(self.stock.positional_embedding) - 1}.get(self.pool)
            rows = text.lengths - 1 if fixed is None else np.full_like(text.lengths, fixed)
            text.memo["readout"] = torch.from_numpy(rows).to(self.device)
        return self._project(outputs.take_along_dim(text.memo["readout"][:, None, None] + shift, dim=1)[:, 0])

    def _project(self, rows: Tensor) -> Tensor:
        rows, projection = self.stock.ln_final(rows), self.stock.text_projection
        if projection is not None:
            rows = projection(rows) if isinstance(projection, nn.Linear) else rows @ projection
        return rows.float()

    def _through_padding(self, text: Text, inputs: Tensor) -> Tensor:
        rows = len(self.stock.positional_embedding) if self.reads_padding else text.tokens.shape[1]
        if "parts" not in text.memo:
            count = -(-len(text.tokens) * rows // self.budget.chunk)
            text.memo["parts"] = [text.select(part) for part in np.array_split(np.arange(len(text.tokens)), count)]

        def encode(part: Text, inputs: Tensor) -> Tensor:
            return self.read(part, self.plain(part, inputs=inputs))

        jobs = [Job(len(part.tokens) * rows, partial(encode, part), [inputs]) for part in text.memo["parts"]]
        return torch.cat(self.bounded(jobs))

    def _through_trees(self, text: Text, groups: Tensor, deep: list[Tensor]) -> Tensor:
        lead = deep[0].shape[-2] if deep else 0
        if lead not in text.memo:
            text.memo[lead] = plant(text, lead, self.budget.chunk, self.device, self.dtype)
        forest: Forest = text.memo[lead]
        parts = groups.split(max(1, self.budget.chunk // forest.trees[0].size))
        jobs = [
            Job(len(part) * tree.size, partial(self._through_tree, tree, lead), [part, *deep])
            for part in parts
            for tree in forest.trees
        ]
        outputs, count = self.bounded(jobs), len(forest.trees)
        features = torch.cat([torch.cat(outputs[i : i + count], dim=1) for i in range(0, len(outputs), count)])
        return features.index_select(1, forest.order)

    def _through_tree(self, tree: Tree, lead: int, groups: Tensor, *deep: Tensor) -> Tensor:
        x = self.stock.token_embedding(tree.tokens).expand(len(groups), -1, -1)
        x = x.index_copy(1, tree.slot_rows, groups.index_select(1, tree.slots))
        x = x + self.stock.positional_embedding.index_select(0, tree.positions)
        first, x = x.split([lead, tree.size - lead], dim=1)
        layers = by_layer(first, deep) if deep else []
        return self._project(run_layers(self.blocks, x, layers, tree.attend, tree.readout))
