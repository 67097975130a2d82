"""A frozen CLIP, loaded through open_clip."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, lru_cache
from typing import Any

import open_clip
import PIL
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vlprompt import __version__, contents, files
from vlprompt.classes import Classes
from vlprompt.data.transforms import Transform
from vlprompt.errors import UserError, one_line
from vlprompt.model.catalog import look_up
from vlprompt.model.image import ImageTower
from vlprompt.model.text import TextTower
from vlprompt.model.tokens import Tokenizer

CPU = torch.device("cpu")


class Backbone:
    """
    The towers `image` and `text`, their `tokenizer`, and open_clip's `model` whose weights they run on.
    It is not an nn.Module, so a method that holds one does not count its weights as its own.
    """

    def __init__(self, name: str, model: Any, *, half: bool = False, private: bool = False) -> None:
        self.entry = look_up(name)
        self.name, self.half, self.private = self.entry.label, half, private
        self.scale = model.logit_scale.exp().item()
        self.model = model.eval().requires_grad_(False).to(torch.float16 if half and not private else torch.float32)
        self.device = model.logit_scale.device
        self.width: int = open_clip.get_model_config(self.entry.architecture)["embed_dim"]
        self.preprocessing: dict[str, Any] = open_clip.get_model_preprocess_cfg(model)
        self.tokenizer = _tokenizer(self.entry.name, model.context_length)
        self.image = ImageTower(model.visual, half=half, private=private)
        self.text = TextTower(model, self.tokenizer.pad, half=half, private=private)

    def encode_sentences(self, sentences: Sequence[str]) -> Tensor:
        """Features [len(sentences), E] with no prompts, not normalised."""
        return self.text(self.tokenizer(Classes(tuple(sentences)), [[sentence] for sentence in sentences]))

    def transform(self, *, photos: bool) -> Transform:
        """Its own preprocessing of test images."""
        given = self.preprocessing
        size = (given["size"],) * 2 if isinstance(given["size"], int) else tuple(given["size"])
        steps = () if given["resize_mode"] == "squash" else ("center_crop",)
        return Transform(size, given["interpolation"], tuple(given["mean"]), tuple(given["std"]), steps, photos=photos)

    @cached_property
    def key(self) -> str:
        """Covers all that decides the bits of a feature, apart from the input."""
        weights = contents.digest(self.entry.weights())
        versions = [__version__, torch.__version__, open_clip.__version__, PIL.__version__]
        config = open_clip.get_model_config(self.entry.architecture)
        return files.digest(self.entry.name, config, weights, self.half, self.device.type, versions)


def load_backbone(name: str, device: torch.device = CPU, *, half: bool = False, private: bool = False) -> Backbone:
    """The shared copy of a backbone or, if `private`, a new one for a method to change."""
    return (_load if private else _load_shared)(look_up(name).name, device, half, private)


def _load(name: str, device: torch.device, half: bool, private: bool) -> Backbone:
    with _Uninitialised():
        model = build_model(name)
    _tokenizer(name, model.context_length)  # if it cannot work, that is found before the weights are downloaded
    weights = look_up(name).weights()
    try:
        open_clip.load_checkpoint(model, str(weights), strict=True)
    except Exception as error:  # safetensors, pickle and torch each have their own
        raise UserError(f"{weights} does not hold the weights of {name}: {one_line(error)}") from None
    return Backbone(name, model.to(device), half=half, private=private)


_load_shared = lru_cache(maxsize=3)(_load)  # a student, a teacher and one more


def empty_backbone(name: str, *, private: bool = False) -> Backbone:
    """The architecture with meaningless weights, to find out what cannot work before anything is downloaded."""
    with _Uninitialised():
        return Backbone(name, build_model(name), private=private)


def build_model(name: str) -> Any:
    """open_clip's model with random weights."""
    entry = look_up(name)
    preprocessing = {key: entry.source.get(key) for key in ("mean", "std", "interpolation", "resize_mode")}
    with _quiet(), torch.random.fork_rng(devices=[]):
        return open_clip.create_model(
            entry.architecture,
            load_weights=False,
            force_quick_gelu=entry.source.get("quick_gelu", False),  # open_clip does not take this from the tag
            force_preprocess_cfg=preprocessing,
        )


@cache
def _tokenizer(name: str, context_length: int) -> Tokenizer:
    try:
        return Tokenizer(look_up(name).tokenizer(), context_length)
    except ImportError:
        raise UserError(f"The tokenizer of {name} needs the extra: pip install '.[siglip]'.") from None


class _Uninitialised(TorchFunctionMode):
    """Skips the random initialisation of weights, which takes longer than reading the real ones."""

    SKIPPED = (nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_, Tensor.uniform_, Tensor.normal_)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self.SKIPPED:
            return args[0] if args else kwargs["tensor"]
        return func(*args, **(kwargs or {}))


@contextmanager
def _quiet() -> Iterator[None]:
    """open_clip warns that a model has no weights yet."""
    logger = logging.getLogger("open_clip")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
