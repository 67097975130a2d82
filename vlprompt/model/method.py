"""The base class of a method's module: its parameters, prompts and loss."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from yacs.config import CfgNode

from vlprompt.classes import Classes
from vlprompt.data.transforms import Transform
from vlprompt.data.wordnet import labels_in_imagenet
from vlprompt.devices import send
from vlprompt.errors import UserError
from vlprompt.model.backbone import Backbone
from vlprompt.model.features import Features
from vlprompt.model.prompts import Prompts
from vlprompt.model.scorer import Scorer
from vlprompt.model.tokens import Piece, Text


@dataclass
class Batch:
    """One training step, as a loss sees it. Where classes are sampled, C counts this step's."""

    image_features: Tensor  # [B, E]
    class_features: Tensor  # [C, E]
    logits: Tensor  # [B, C]
    labels: Tensor  # [B], columns of the logits
    teacher_features: Tensor  # [B, the teacher's E], unit-norm, of the same crops; empty with no teacher
    class_ids: Tensor  # [C], each column's label in the dataset
    offsets: Tensor  # to add to any logits before a softmax: [B, C] where classes are sampled, else 0
    other_features: dict[str, Tensor] = field(default_factory=dict)  # as the teacher's, of its other frozen towers

    def cross_entropy(self, logits: Tensor | None = None) -> Tensor:
        return F.cross_entropy((self.logits if logits is None else logits) + self.offsets, self.labels)

    def divergence(self, teacher_logits: Tensor, temperature: float = 1.0) -> Tensor:
        """KL(teacher || student), summed over classes and averaged over images."""
        student, teacher = ((x / temperature + self.offsets).log_softmax(-1) for x in (self.logits, teacher_logits))
        return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


class Method(nn.Module):
    """
    Zero-shot CLIP, until a subclass says otherwise.

    It is built with no dataset, from its trainer's settings `cfg`, a backbone `clip` and the `classes` that it
    is trained on. Its trainable parameters and persistent buffers are all that is saved.
    """

    conditional: ClassVar[bool] = False  # class features depend on the image
    classes_apart: ClassVar[bool] = False  # no logit depends on the other classes, so joint scoring reuses a half's
    changes_backbone: ClassVar[bool] = False  # trains or wraps the backbone's weights, so it needs its own copy
    knows_variants: ClassVar[bool] = False  # trained on ImageNet, it scores the variants' classes as its own
    of_dataset: ClassVar[tuple[str, ...]] = ()  # buffers that may stay empty, and are never loaded for another dataset
    start = "random"  # where the prompts start from, for the log and the results

    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__()
        self.cfg, self.clip, self.classes = cfg, clip, classes

    # What most methods define

    def sentences(self, classes: Classes) -> Sequence[Sequence[Piece]]:
        """Each class's sentence, in pieces: words, or a `range` of slots in the input text prompts."""
        return [[sentence] for sentence in classes.sentences()]

    def text_prompts(self) -> Prompts | None:
        return None

    def image_prompts(self) -> Prompts | None:
        return None

    def prepare(self, teacher: Backbone) -> None:
        """Computes the loss's fixed targets, before training. With no teacher named, it gets the frozen backbone."""

    def loss(self, batch: Batch) -> dict[str, Tensor]:
        """Named terms, each a mean over images. Each is logged, and their sum is minimised."""
        return {"cross_entropy": batch.cross_entropy()}

    # What unusual methods replace

    def image_features(self, images: Tensor) -> Tensor:
        """Unit-norm [B, E]. Any tensor with B rows will do, if `logits` and `loss` expect it."""
        return F.normalize(self.clip.image(images, self.image_prompts()), dim=-1)

    def class_features(self, text: Text, images: Tensor | None = None) -> Tensor:
        """Unit-norm [C, E]. A `conditional` method gets the image features, and returns [B, C, E]."""
        prompts = self.text_prompts()
        if prompts is not None or self.clip.private:
            return F.normalize(self.clip.text(text, prompts), dim=-1)
        if "features" not in text.memo:
            text.memo["features"] = F.normalize(self.clip.text(text), dim=-1)
        return text.memo["features"]

    def logits(self, images: Tensor, classes: Tensor, seen: bool) -> Tensor:
        """[B, C] from the features of both. `seen` says whether to score classes as ones it was trained on."""
        cosines = torch.einsum("be,bce->bc", images, classes) if self.conditional else images @ classes.T
        return self.clip.scale * cosines

    def class_offsets(self, classes: Classes, features: Tensor) -> Tensor | None:
        """[C], to add to the logits in scoring, from the classes and their `class_features`."""
        return None

    def fixed_features(self, transform: Transform, workers: int) -> Features | None:
        """`image_features` through the cache, if nothing learned changes them, so that all runs share them."""
        return Features(self.clip, transform, workers) if self.frozen_images else None

    def scorer(self, classes: Classes, transform: Transform, seed: int) -> Scorer | None:
        """Replaces `image_features` and `logits` in scoring and `predict`. It gets the test transform and the seed."""
        return None

    # What the engine calls, and helpers

    def tokenize(self, classes: Classes) -> Text:
        return self.clip.tokenizer(classes, self.sentences(classes))

    def layout(self) -> str:
        """Where the prompts stand among the words, whatever the classes."""
        twin = copy(self)  # a method may accept only its own classes
        twin.classes = Classes(("class",) * len(self.classes), self.classes.template)
        return self.clip.tokenizer.describe(twin.tokenize(twin.classes))

    def require_own(self, classes: Classes, reason: str) -> None:
        """For a method with parameters for each class."""
        if classes.names != self.classes.names and not self.variant_labels(classes):
            raise UserError(f"{reason}, so it cannot score classes that it was not trained on. Use fewshot.")

    def variant_labels(self, classes: Classes) -> list[int]:
        """The training labels of a variant of ImageNet, if the method `knows_variants`; else empty."""
        return labels_in_imagenet(classes, self.classes) if self.knows_variants else []

    @property
    def frozen_images(self) -> bool:
        """Whether image features are the backbone's own, which can be computed ahead and cached."""
        replaced = type(self).image_features is not Method.image_features
        return not (replaced or self.clip.private) and self.image_prompts() is None

    def learned(self) -> dict[str, Tensor]:
        frozen = {name for name, p in self.named_parameters(remove_duplicate=False) if not p.requires_grad}
        unsaved = frozen | {name for name in self.of_dataset if not self.get_buffer(name).numel()}
        return {name: tensor for name, tensor in self.state_dict().items() if name not in unsaved}


class Head:
    """From image features to logits, for one set of classes. Their features are computed once if the method allows."""

    @torch.no_grad()
    def __init__(self, method: Method, classes: Classes) -> None:
        self.method, self.columns = method.eval(), None
        labels = torch.tensor(classes.among(method.classes))
        if variant := method.variant_labels(classes):
            self.columns, classes = send(torch.tensor(variant), method.clip.device), method.classes
            labels = torch.arange(len(classes))
        elif len(classes) == len(method.classes) and labels.min() >= 0 and labels.diff().ne(1).any():
            # Its own classes in another order: a method with parameters for each class expects its own.
            self.columns = send(labels, method.clip.device)
            classes = replace(method.classes, template=classes.template)
        self.text, self.seen = method.tokenize(classes), send(labels >= 0, method.clip.device)  # [C]
        self._kinds = set((labels >= 0).tolist())
        self.features = None if method.conditional else method.class_features(self.text)
        self.offsets = None if self.features is None else method.class_offsets(classes, self.features)

    def features_by_column(self) -> Tensor | None:
        """The class features in the order of the logits; None if they depend on the image."""
        if self.features is None or self.columns is None:
            return self.features
        return self.features.index_select(0, self.columns)

    @torch.no_grad()
    def __call__(self, images: Tensor) -> Tensor:
        if self.features is not None:
            return self._logits(images, self.features)
        parts = images.split(max(1, 2**16 // len(self.text.classes)))  # bounds the [B, C, E] class features
        return torch.cat([self._logits(part, self.method.class_features(self.text, part)) for part in parts])

    def _logits(self, images: Tensor, classes: Tensor) -> Tensor:
        """Where only some classes were seen, each column is taken from the scoring that suits it."""
        logits, *as_unseen = (self.method.logits(images, classes, seen) for seen in sorted(self._kinds, reverse=True))
        if as_unseen:
            logits = torch.where(self.seen, logits, as_unseen[0])
        if self.offsets is not None:
            logits = logits + self.offsets
        return logits if self.columns is None else logits.index_select(1, self.columns)
