"""Chooses a folder's file of weights, and recognises the files that open_clip cannot read."""

import re
import zipfile
from pathlib import Path

from vlprompt.errors import UserError

# open_clip's order. A repository often holds the same weights for transformers too, as model.safetensors.
PREFERRED = (
    "open_clip_model.safetensors", "open_clip_pytorch_model.safetensors", "open_clip_pytorch_model.bin",
    "open_clip_pytorch_model.pth", "model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth",
)  # fmt: skip
SUFFIX_RANKS = {".safetensors": 0, ".bin": 1, ".pth": 1, ".pt": 2}  # open_clip does not look for the last


def choose_weights(folder: Path) -> Path | None:
    """The file that open_clip would load from `folder`, or else a .pt file."""
    preferred = [folder / name for name in PREFERRED if (folder / name).is_file()]
    others = [file for file in folder.glob("[!.]*") if file.suffix in SUFFIX_RANKS and file.is_file()]
    return next(iter(preferred or sorted(others, key=lambda file: (SUFFIX_RANKS[file.suffix], file))), None)


def check_weights(file: Path) -> None:
    """Raises UserError for a Git LFS pointer, a TorchScript archive, or a model saved by transformers."""
    with file.open("rb") as stream:
        start = stream.read(2**18)  # safetensors and torch.save both put the tensors' names first
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{file} is a Git LFS pointer, not the weights. Run `git lfs pull` in its repository.")
    if start.startswith(b"PK") and _is_torchscript(file):
        raise UserError(
            f"{file} is TorchScript, as OpenAI's downloads are, which open_clip cannot read. "
            f"For the same weights, write the backbone by its name, as in {_openai_name(file.name)}."
        )
    if re.search(rb"(text|vision)_model\.(embeddings|encoder\.layers)\.", start):
        raise for_transformers(str(file))


def for_transformers(name: str) -> UserError:
    return UserError(f"{name} was saved for transformers. {not_transformers(name)}")


def not_transformers(name: str) -> str:
    """The advice for a model that is, or may be, in the format of transformers."""
    return (
        f"vlprompt reads open_clip's format, not that of transformers. For OpenAI's weights, write the backbone as in "
        f"{_openai_name(name)}; for others, use their open_clip release."
    )


def _is_torchscript(file: Path) -> bool:
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/constants.pkl") for name in archive.namelist())
    except zipfile.BadZipFile:
        raise UserError(f"{file} is damaged or cut short. Download it again.") from None


def _openai_name(name: str) -> str:
    """Our name for the model that OpenAI's file or repository `name` holds, or else an example."""
    if vit := re.search(r"vit-([bl])[a-z]*-(?:patch)?(\d+)(-336)?", name, re.IGNORECASE):
        return f"ViT-{vit[1].upper()}/{vit[2]}{'@336px' if vit[3] else ''}"
    resnet = re.search(r"RN\d+(x\d+)?", name)
    return resnet[0] if resnet else "ViT-B/16"
