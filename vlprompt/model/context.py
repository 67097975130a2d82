"""Where input text prompts start from."""

from typing import NamedTuple

from torch import Tensor

from vlprompt.errors import UserError
from vlprompt.model.backbone import Backbone
from vlprompt.model.prompts import random_prompts
from vlprompt.model.tokens import Piece

LONGEST_PARTIAL = 4  # MaPLe and its descendants drop the phrase above this many prompts


class Context(NamedTuple):
    vectors: Tensor  # [n, W]
    pieces: list[Piece]  # what stands before the class name: the slots, then any words that stay frozen
    origin: str


def whole_phrase(clip: Backbone, phrase: str, n: int) -> Context:
    """CoOp's rule: a phrase sets the number of prompts, and `n` counts only if there is none."""
    tokens = clip.tokenizer.encode(phrase.replace("_", " "))
    return _from_tokens(clip, tokens, len(tokens) or n)


def start_of_phrase(clip: Backbone, phrase: str, n: int) -> Context:
    """MaPLe's rule: the first `n` tokens are learned, and the rest of the phrase stays as words."""
    tokens = clip.tokenizer.encode(phrase.replace("_", " "))
    return _from_tokens(clip, tokens if n <= min(len(tokens), LONGEST_PARTIAL) else [], n)


def _from_tokens(clip: Backbone, tokens: list[int], n: int) -> Context:
    if not 1 <= n < clip.tokenizer.context_length:
        raise UserError(f"The number of text prompts must be from 1 to {clip.tokenizer.context_length - 1}, not {n}.")
    if not tokens:
        return Context(random_prompts(n, clip.text.width), [range(n)], "random")
    return Context(clip.text.embed(tokens[:n]), [range(n), tokens[n:]], "phrase")
