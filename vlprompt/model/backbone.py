"""A frozen CLIP, loaded through open_clip."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vlprompt import cache, contents, files
from vlprompt.classes import Classes
from vlprompt.data.transforms import Transform
from vlprompt.devices import explaining_memory
from vlprompt.errors import UserError, one_line
from vlprompt.model.catalog import CONFIG_FILE, TIMM, Entry, look_up
from vlprompt.model.image import ImageTower
from vlprompt.model.text import TextTower
from vlprompt.model.tokens import Tokenizer

CPU = torch.device("cpu")
IMAGE_SIDE = ("visual.", "logit_")  # how the names of the weights begin that images need
_tokenizers: dict[tuple[str, int], Tokenizer] = {}


class Backbone:
    """
    The towers `image` and `text`, their `tokenizer`, and open_clip's `model` whose weights they run on.
    It is not an nn.Module, so a method that holds one does not count its weights as its own.

    read_text: fills in the text tower's weights, if `model` lacks them. It is called when they are first needed.
    """

    def __init__(
        self,
        name: str | Entry,
        model: Any,
        *,
        half: bool = False,
        private: bool = False,
        read_text: Callable[[], None] | None = None,
    ) -> None:
        self.entry = look_up(name) if isinstance(name, str) else name
        self.name, self.half, self.private = self.entry.label, half, private
        self.scale = model.logit_scale.exp().item()
        self._model, self._read_text = model.eval().requires_grad_(False), read_text
        self._dtype = torch.float16 if half and not private else torch.float32
        self.width: int = open_clip.get_model_config(self.entry.architecture)["embed_dim"]
        self.preprocessing: dict[str, Any] = open_clip.get_model_preprocess_cfg(model)
        self.image = ImageTower(model.visual.to(self._dtype), half=half, private=private)
        self.device = self.image.device

    @cached_property
    def model(self) -> Any:
        if self._read_text:
            self._read_text()
        return self._model.to(self.device, self._dtype)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return _tokenizer(self.entry, self._model.context_length)

    @cached_property
    def text(self) -> TextTower:
        return TextTower(self.model, self.tokenizer.pad, half=self.half, private=self.private)

    def free_text(self) -> None:
        """On a CPU, gives back the memory of the text tower's weights, if they can be read again when next needed."""
        if self.device == CPU and self._read_text and vars(self).pop("model", None) is not None:
            vars(self).pop("text", None)
            for name, parameter in self._model.named_parameters():
                if not name.startswith(IMAGE_SIDE):
                    parameter.data = torch.empty_like(parameter)

    def encode_sentences(self, sentences: Sequence[str]) -> Tensor:
        """Features [len(sentences), E] with no prompts, not normalised."""
        return self.text(self.tokenizer(Classes(tuple(sentences)), [[sentence] for sentence in sentences]))

    def encode_ensembles(self, sentences: Sequence[Sequence[str]], normalize_each: bool) -> Tensor:
        """Unit-norm features [C, E], each the mean over one class's sentences."""
        features = self.encode_sentences([sentence for group in sentences for sentence in group])
        groups = (F.normalize(features, dim=-1) if normalize_each else features).split([*map(len, sentences)])
        return F.normalize(torch.stack([group.mean(0) for group in groups]), dim=-1)

    def encode_images(self, images: Tensor) -> Tensor:
        """Unit-norm features [B, E] with no prompts."""
        return F.normalize(self.image(images), dim=-1)

    def transform(self, *, photos: bool) -> Transform:
        """Its own preprocessing of test images."""
        given = self.preprocessing
        size = (given["size"],) * 2 if isinstance(given["size"], int) else tuple(given["size"])
        steps = () if given["resize_mode"] == "squash" else ("center_crop",)
        return Transform(size, given["interpolation"], tuple(given["mean"]), tuple(given["std"]), steps, photos=photos)

    @cached_property
    def key(self) -> str:
        """Covers all about the backbone that decides a feature."""
        return files.digest(weights_digest(self.entry.name), self.half, self.device.type)


def weights_digest(name: str) -> str:
    """A hash of a backbone's weights and architecture, wherever they lie; "" if they are not on disk."""
    entry = look_up(name)
    if not (file := entry.on_disk()) or not file.is_file():
        return ""
    scheme, _, folder = entry.architecture.partition(":")
    config = Path(folder, "config.json" if entry.name.startswith(TIMM) else CONFIG_FILE)
    architecture = json.loads(config.read_bytes()) if scheme == "local-dir" else entry.architecture
    digest = files.digest(contents.digest(file), architecture, entry.source.get("quick_gelu", False))
    if "file" in entry.source and last_seen(digest) != entry.name:
        cache.put(files.digest("where", digest), entry.name.encode())
    return digest


def last_seen(digest: str) -> str:
    """The name under which local weights were last used, so that prompts can follow them when they move."""
    return (cache.get(files.digest("where", digest)) or b"").decode()


def load_backbone(name: str, device: torch.device = CPU, *, half: bool = False, private: bool = False) -> Backbone:
    """The shared copy of a backbone or, if `private`, a new one for a method to change."""
    entry = look_up(name)
    if private:
        return _load(entry.name, device, half, private)
    if not entry.on_disk():
        _tokenizer(entry, open_clip.get_model_config(entry.architecture)["text_cfg"].get("context_length", 77))
        entry.weights()  # after the tokenizer, which is quicker to fail
    return _load_shared(entry.name, weights_digest(name), device, half)


@explaining_memory()
def _load(name: str, device: torch.device, half: bool, private: bool) -> Backbone:
    with _Uninitialised():
        model = build_model(name)
    weights = look_up(name).weights()
    if private or weights.suffix != ".safetensors":  # only that format can be read in part
        _read(model, name, weights)
        return Backbone(name, model.to(device), half=half, private=private)
    _read(model, name, weights, skip=lambda key: not key.startswith(IMAGE_SIDE))
    model.visual.to(device)
    digest = weights_digest(name)

    def read_text() -> None:
        if weights_digest(name) != digest:
            raise UserError(f"{weights} was moved or changed while it was in use. Run the command again.")
        # A backward pass may be waiting, and would take even a copy onto itself for a change of the image tower.
        _read(model, name, weights, skip=lambda key: key.startswith("visual."), check=False)

    return Backbone(name, model, half=half, read_text=read_text)


def _read(
    model: Any, name: str, weights: Path, skip: Callable[[str], bool] = lambda key: False, *, check: bool = True
) -> None:
    """To `check` a skipped tensor's name and shape, it is copied onto itself, which touches no memory."""

    def leave_out(module: Any, stored: dict[str, Tensor], *_: Any) -> None:
        for key, tensor in module.state_dict().items():
            if skip(key) and not check:
                stored.pop(key, None)
            elif skip(key) and key in stored and stored[key].shape == tensor.shape:
                stored[key] = tensor

    try:
        with model.register_load_state_dict_pre_hook(leave_out):
            open_clip.load_checkpoint(model, str(weights), strict=check)
    except Exception as error:  # safetensors, pickle and torch each have their own
        raise UserError(f"{weights} does not hold the weights of {name}: {one_line(error)}") from None


@lru_cache(maxsize=3)  # a student, a teacher and one more
def _load_shared(name: str, weights: str, device: torch.device, half: bool) -> Backbone:
    """`weights` is their hash: a file that has been replaced is loaded again."""
    return _load(name, device, half, private=False)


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


def _tokenizer(entry: Entry, context_length: int) -> Tokenizer:
    """Loading one takes a quarter of a second, and OpenAI's models all have the same."""
    text = open_clip.get_model_config(entry.architecture)["text_cfg"]
    key = (entry.name if any("token" in name for name in text) else "CLIP's", context_length)
    try:
        if key not in _tokenizers:
            _tokenizers[key] = Tokenizer(entry.tokenizer(), context_length)
    except ImportError:
        raise UserError(f"The tokenizer of {entry.name} needs the extra: pip install '.[siglip]'.") from None
    return _tokenizers[key]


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
