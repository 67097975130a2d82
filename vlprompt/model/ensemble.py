"""Class features from hand-written sentences."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from vlprompt import files
from vlprompt.model import tensor_cache
from vlprompt.model.backbone import Backbone
from vlprompt.model.behaviour import deviations, for_features

CLASSES_AT_ONCE = 128  # with all their sentences, so that names share their templates' beginnings


def sentence_features(clip: Backbone, sentences: Sequence[Sequence[str]]) -> Iterator[Tensor]:
    """For each class in turn, the features [its sentences, E], not normalised."""
    for part in _parts(sentences):
        with torch.no_grad():
            features = clip.encode_sentences([sentence for group in part for sentence in group])
        yield from features.split([len(group) for group in part])


def ensemble(clip: Backbone, sentences: Sequence[Sequence[str]], *, normalize_each: bool = True) -> Tensor:
    """Unit-norm features [C, E], each the mean over one class's sentences. They are cached on disk."""
    means = []
    for part in tqdm(_parts(sentences), desc="class features", disable=None, leave=False, delay=2):
        key = files.digest("ensemble", clip.key, deviations(for_features()).get("towers"), part, normalize_each)
        features = None if clip.private else tensor_cache.get(key, clip.device)
        if features is None:
            with torch.no_grad():
                features = clip.encode_ensembles(part, normalize_each)
            if not clip.private:
                tensor_cache.put(key, features)
        means.append(features)
    return torch.cat(means)


def _parts(sentences: Sequence[Sequence[str]]) -> list[Sequence[Sequence[str]]]:
    return [sentences[i : i + CLASSES_AT_ONCE] for i in range(0, len(sentences), CLASSES_AT_ONCE)]
