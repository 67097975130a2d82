"""
A linear probe (Radford et al., 2021): L2-regularised logistic regression on frozen image features.

The strength is chosen on the few-shot validation images. Unlike CoOp's `lpclip`, we use unit-norm features and
one fixed grid of strengths, where it refines a coarse grid by bisection.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from yacs.config import CfgNode

from vlprompt import TRAINER_REGISTRY, Method, Trainer, Training
from vlprompt.classes import Classes
from vlprompt.model.backbone import Backbone
from vlprompt.model.tokens import Piece, Text

STRENGTHS = [10 ** (-half_decades / 2) for half_decades in range(13)]  # strongest first: each fit starts the next


class LinearProbeModel(Method):
    start = "zeros"

    def __init__(self, cfg: CfgNode, clip: Backbone, classes: Classes) -> None:
        super().__init__(cfg, clip, classes)
        self.weight = nn.Parameter(torch.zeros(len(classes), clip.width))
        self.bias = nn.Parameter(torch.zeros(len(classes)))

    def sentences(self, classes: Classes) -> list[list[Piece]]:
        self.require_own(classes, "A linear probe learns a weight for each class")
        return [[] for _ in classes.names]

    def class_features(self, text: Text, images: Tensor | None = None) -> Tensor:
        return self.weight

    def logits(self, images: Tensor, classes: Tensor, seen: bool) -> Tensor:
        return images @ classes.T + self.bias

    def solve(self, features: Tensor, labels: Tensor, strength: float) -> None:
        """Minimises summed cross-entropy + strength / 2 x squared weights: scikit-learn's at C = 1 / strength."""
        optimizer = torch.optim.LBFGS(self.parameters(), max_iter=200, history_size=10, line_search_fn="strong_wolfe")

        def objective() -> Tensor:
            optimizer.zero_grad()
            loss = F.cross_entropy(self.logits(features, self.weight, True), labels, reduction="sum")
            loss = loss + strength / 2 * self.weight.square().sum()
            loss.backward()
            return loss

        optimizer.step(objective)


@TRAINER_REGISTRY.register()
class LinearProbe(Trainer):
    """Logistic regression on frozen image features. It scores only the classes that it was trained on."""

    module = LinearProbeModel
    defaults = {"STRENGTH": 0.0}  # 0 chooses it on validation images
    model: LinearProbeModel

    def fit(self, training: Training) -> None:
        model, strength = self.model, self.settings.STRENGTH
        train = self._features("train")
        if not strength:
            val, merits = self._features("val"), {}
            for candidate in STRENGTHS:
                model.solve(*train, candidate)
                loss, accuracy = self._figures(*val)
                merits[candidate] = (accuracy, -loss)
            strength = max(merits, key=merits.__getitem__)
            for parameter in model.parameters():
                nn.init.zeros_(parameter)
        model.solve(*train, strength)
        self.state["strength"] = strength
        loss, accuracy = self._figures(*train)
        training.solved(len(train[0]), loss=loss, accuracy=accuracy, strength=strength)
        training.say(f"L2 strength {strength:.3g}, training accuracy {accuracy:.1f}")

    def tuned(self) -> dict[str, float]:
        return {f"{self.section()}.STRENGTH": self.state["strength"]}

    def _features(self, split: str) -> tuple[Tensor, Tensor]:
        items = self.dataset.images_of(split)
        features = self.frozen_features().of(items, by_image=self.dataset.grows)
        return features, torch.tensor([item.label for item in items], device=self.device)

    @torch.no_grad()
    def _figures(self, features: Tensor, labels: Tensor) -> tuple[float, float]:
        logits = self.model.logits(features, self.model.weight, True)
        return F.cross_entropy(logits, labels).item(), 100 * (logits.argmax(-1) == labels).float().mean().item()
