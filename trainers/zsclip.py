"""
Zero-shot CLIP (Radford et al., 2021, arXiv 2103.00020): each class's feature comes from hand-written sentences.

Several sentences are averaged as unit-norm embeddings, as in CLIP, or as probabilities. They come from templates,
or from descriptions of each class (CuPL, Pratt et al., 2023; attributes, Menon and Vondrick, 2023).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from vlprompt import TRAINER_REGISTRY, Method, Trainer, UserError
from vlprompt.data.sentences import class_sentences
from vlprompt.model.ensemble import ensemble, sentence_features
from vlprompt.model.tokens import Text


class ZeroshotModel(Method):
    def class_features(self, text: Text, images: Tensor | None = None) -> Tensor:
        """[C, E]; or [C, templates, E] when probabilities are averaged."""
        cfg = self.cfg
        sentences = class_sentences(text.classes, cfg)
        if cfg.AVERAGE == "embeddings":
            return ensemble(self.clip, sentences)
        if cfg.AVERAGE != "probabilities":
            raise UserError(f"AVERAGE must be embeddings or probabilities, not {cfg.AVERAGE!r}.")
        if cfg.DESCRIPTIONS_FILE or cfg.WORDNET:
            raise UserError("Descriptions differ from class to class, so AVERAGE must be embeddings.")
        return F.normalize(torch.stack(list(sentence_features(self.clip, sentences))), dim=-1)

    def logits(self, images: Tensor, classes: Tensor, seen: bool) -> Tensor:
        if classes.dim() == 2:
            return super().logits(images, classes, seen)
        each = self.clip.scale * torch.einsum("be,cte->btc", images, classes)
        return each.log_softmax(-1).logsumexp(1).log_softmax(-1)


@TRAINER_REGISTRY.register()
class ZeroshotCLIP(Trainer):
    """Hand-written prompts; by default the dataset's one template."""

    module = ZeroshotModel
    learns = False
    defaults = {
        "TEMPLATES": "dataset",
        "TEMPLATES_FILE": "",
        "DESCRIPTIONS_FILE": "",
        "WORDNET": False,
        "AVERAGE": "embeddings",
    }


@TRAINER_REGISTRY.register()
class ZeroshotCLIP2(ZeroshotCLIP):
    """CLIP's seven selected templates, and the dataset's own except on ImageNet."""

    defaults = {**ZeroshotCLIP.defaults, "TEMPLATES": "ensemble"}
