"""Two corrections to a prompted model's scores, for the classes of its dataset that it was not trained on."""

from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from yacs.config import CfgNode

from vlprompt.classes import Classes
from vlprompt.data.base import DatasetBase
from vlprompt.data.sentences import named_templates
from vlprompt.devices import send
from vlprompt.model.backbone import Backbone
from vlprompt.model.centring import choose_centre
from vlprompt.model.ensemble import ensemble
from vlprompt.model.features import Features
from vlprompt.model.method import Method
from vlprompt.model.tokens import Text


class CorrectsUnseen(Method):
    """
    With the setting CORRECT_UNSEEN, such a class's feature is the mean of the prompted one and the frozen one of
    TEMPLATES, and its score is centred. Neither takes a second pass over an image. Other datasets are left alone.
    """

    of_dataset = ("centring",)
    centring: Tensor  # [2, E]: the centre, and the trained classes' mean frozen feature

    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        self.register_buffer("centring", torch.empty(0))

    def measure_bias(self, dataset: DatasetBase, frozen_images: Callable[[], Features]) -> None:
        """On the training images' frozen features, since the prompts hide the bias on the classes that they fit."""
        if self.cfg.CORRECT_UNSEEN:
            items, classes = dataset.images_of("train"), self._frozen(self.classes)
            labels = send(torch.tensor([item.label for item in items]), self.clip.device)
            centre, _ = choose_centre(frozen_images().of(items), labels, classes, self.clip.scale)
            self.centring = torch.stack([centre, classes.mean(0)])

    def class_features(self, text: Text, images: Tensor | None = None) -> Tensor:
        features = super().class_features(text, images)
        if unseen := self._unseen(text.classes):
            frozen = self._frozen(replace(text.classes, names=tuple(text.classes.names[i] for i in unseen)))
            rows = send(torch.tensor(unseen), self.clip.device)
            return features.index_copy(0, rows, F.normalize(features.index_select(0, rows) + frozen, dim=-1))
        return features

    def class_offsets(self, classes: Classes, features: Tensor) -> Tensor | None:
        """Counted from the trained classes' mean, so that the scores of both kinds can stand side by side."""
        if not (unseen := self._unseen(classes)):
            return None
        (centre, trained), rows = self.centring, send(torch.tensor(unseen), self.clip.device)
        offsets = self.clip.scale * (trained - features.index_select(0, rows)) @ centre
        return features.new_zeros(len(classes)).index_copy(0, rows, offsets)

    def _unseen(self, classes: Classes) -> list[int]:
        """The columns to correct."""
        active = self.cfg.CORRECT_UNSEEN and len(self.centring) and not self.training
        if not active or classes.dataset != self.classes.dataset:
            return []
        return [column for column, label in enumerate(classes.among(self.classes)) if label < 0]

    def _frozen(self, classes: Classes) -> Tensor:
        return ensemble(self.clip, classes.fill(named_templates(self.cfg.TEMPLATES, classes)))
