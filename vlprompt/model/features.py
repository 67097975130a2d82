"""Image features, computed ahead of their use and cached on disk under the contents of their images."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import lru_cache
from itertools import tee

import PIL.features
import torch
from torch import Tensor
from tqdm import tqdm

from vlprompt import cache, contents, files
from vlprompt.data.base import Datum
from vlprompt.data.loader import load_batches
from vlprompt.data.transforms import Transform, View
from vlprompt.devices import send
from vlprompt.model import tensor_cache
from vlprompt.model.backbone import Backbone
from vlprompt.model.behaviour import deviations, for_features

BLOCK = 50  # images


class Features:
    """Unit-norm features of the frozen image tower or, given `encode` and a `key` that covers it, of a method's."""

    def __init__(
        self,
        clip: Backbone,
        transform: Transform,
        workers: int = 0,
        encode: Callable[[Tensor], Tensor] | None = None,
        key: str = "",
    ) -> None:
        self.device, self.transform, self.workers = clip.device, transform, workers
        self.encode = torch.no_grad()(encode or clip.encode_images)
        code = deviations(for_features(transform.steps)), PIL.features.check_feature("libjpeg_turbo")
        self.key = files.digest("images", clip.key, asdict(transform), code, key)

    def by_block(self, blocks: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        """
        Each block's features, cached as a whole. A matrix product's last bits depend on its row count, so only
        whole blocks give training the same bits whether it finds them in the cache or not.
        """
        keyed = ((block, self._key(block)) for block in blocks)
        now, ahead = tee((block, key, cache.has(key)) for block, key in keyed)
        decoded = self._decode(block for block, _, stored in ahead if not stored)
        for block, key, stored in now:
            features = tensor_cache.get(key, self.device) if stored else None
            if features is None:  # if it was stored, it has since been trimmed or damaged
                features = self.encode(next(self._decode([block]) if stored else decoded))
                tensor_cache.put(key, features)
            yield features

    def by_image(self, blocks: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        """
        Each block's features, cached image by image, so that sets which overlap share them. Rows are filed under
        the start of their image's hash: blocks in the order of those hashes read each file once.
        """
        shard = lru_cache(maxsize=2 * BLOCK)(lambda name: tensor_cache.get_rows(files.digest(self.key, name)))

        def look_up(block: Sequence[View]) -> tuple[list[str], dict[str, Tensor], dict[str, View]]:
            views = dict(zip(block, contents.digests(view.path for view in block), strict=True))
            names = [f"{views[view][:32]} {view.seed}" for view in block]
            found = {name: shard(name[:2])[name] for name in names if name in shard(name[:2])}
            return names, found, {name: view for name, view in zip(names, block, strict=True) if name not in found}

        now, ahead = tee(map(look_up, blocks))
        decoded = self._decode(list(missing.values()) for _, _, missing in ahead if missing)
        for names, found, missing in now:
            if missing:
                found |= dict(zip(missing, self.encode(next(decoded)).cpu(), strict=True))
                added: dict[str, dict[str, Tensor]] = defaultdict(dict)
                for name in missing:
                    added[name[:2]][name] = found[name]
                for start, rows in added.items():
                    tensor_cache.add_rows(files.digest(self.key, start), rows)
            yield send(torch.stack([found[name] for name in names]), self.device)

    def of(self, items: Sequence[Datum | View], *, by_image: bool = False) -> Tensor:
        """The features of images, or of views of them, in the order given."""
        views = [item if isinstance(item, View) else View(item.impath) for item in items]
        blocks = mixed_blocks([view.path for view in views])
        stream = (self.by_image if by_image else self.by_block)([views[i] for i in block] for block in blocks)
        features = torch.cat(list(tqdm(stream, "image features", len(blocks), leave=False, disable=None, delay=2)))
        return features[send(torch.tensor([i for block in blocks for i in block]).argsort(), self.device)]

    def _decode(self, blocks: Iterable[Sequence[View]]) -> Iterator[Tensor]:
        return load_batches(blocks, self.transform, self.device, self.workers)

    def _key(self, block: Sequence[View]) -> str:
        return files.digest(self.key, contents.digests(view.path for view in block), [view.seed for view in block])


def mixed_blocks(paths: Sequence[str]) -> list[list[int]]:
    """Blocks of indices, in the order of the images' hashes. So neither a block nor its order tells of any label."""
    order = sorted(range(len(paths)), key=contents.digests(paths).__getitem__)
    return [order[i : i + BLOCK] for i in range(0, len(order), BLOCK)]
