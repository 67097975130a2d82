"""Classes' sentences as tokens with slots for prompts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from open_clip import SimpleTokenizer

from vlprompt.classes import Classes
from vlprompt.errors import UserError

Piece = str | range | list[int]  # of a sentence: words, prompt slots, or token ids


@dataclass
class Text:
    """
    A sentence for each class.

    tokens: [C, L], padded. Slot s of the prompts is written -1 - s.
    lengths: [C], up to and including the end-of-text token.
    memo: what the text tower has worked out for these sentences, and will need again.
    """

    classes: Classes
    tokens: np.ndarray
    lengths: np.ndarray
    memo: dict[Any, Any] = field(default_factory=dict)

    def select(self, labels: np.ndarray) -> "Text":
        names = tuple(self.classes.names[label] for label in labels)
        return Text(replace(self.classes, names=names, wnids=(), ids=()), self.tokens[labels], self.lengths[labels])


class Tokenizer:
    """An open_clip tokenizer that takes sentences in pieces and never cuts one short."""

    def __init__(self, stock: Any, context_length: int) -> None:
        self.stock, self.context_length = stock, context_length
        self.encode = lru_cache(maxsize=2**16)(self._encode)
        # What surrounds one word shows how this tokenizer starts, ends and pads a sentence.
        probe, word = stock(["a"])[0].tolist(), self.encode("a")
        at = probe.index(word[0])
        self.start, (self.end, self.pad, *rest) = probe[:at], probe[at + len(word) :]
        if set(rest) != {self.pad}:
            raise UserError("This backbone's tokenizer puts tokens after the padding, which vlprompt cannot follow.")

    def _encode(self, words: str) -> list[int]:
        if isinstance(self.stock, SimpleTokenizer):
            return self.stock.encode(words)
        return self.stock.tokenizer(self.stock.clean_fn(words), add_special_tokens=False).input_ids

    def __call__(self, classes: Classes, sentences: Sequence[Sequence[Piece]]) -> Text:
        rows = [[*self.start, *(t for piece in pieces for t in self._ids(piece)), self.end] for pieces in sentences]
        lengths = np.array([len(row) for row in rows])
        if lengths.max() > self.context_length:
            raise UserError(
                f"The sentence for class {classes.names[lengths.argmax()][:80]!r} has {lengths.max()} tokens with its "
                f"prompts, and the text tower reads {self.context_length}. Shorten it, or use fewer prompts."
            )
        tokens = np.full((len(rows), lengths.max()), self.pad)
        tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = [token for row in rows for token in row]
        return Text(classes, tokens, lengths)

    def _ids(self, piece: Piece) -> list[int]:
        if isinstance(piece, str):
            return self.encode(piece)
        return [-1 - slot for slot in piece] if isinstance(piece, range) else piece

    def word(self, token: int) -> str:
        """A token as text; a slot as its number in brackets."""
        if token < 0:
            return f"[{-token}]"
        decoder = self.stock if isinstance(self.stock, SimpleTokenizer) else self.stock.tokenizer
        return decoder.decode([token]).strip()

    def describe(self, text: Text) -> str:
        """The first sentence, token by token."""
        return " ".join(self.word(token) for token in text.tokens[0, : text.lengths[0]].tolist())
