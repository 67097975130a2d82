"""Installs the top-level trainers/, datasets/ and configs/ under `vlprompt.`; the rest is in pyproject.toml."""

from setuptools import setup

SHARED = ["data", "model", "settings", "storage", "evaluate", "train", "runs", "tools", "reports", "interop", "cli"]
TOP_LEVEL = ["trainers", "datasets", "configs"]

setup(
    packages=["vlprompt", *(f"vlprompt.{name}" for name in SHARED + TOP_LEVEL)],
    package_dir={"vlprompt": "vlprompt", **{f"vlprompt.{name}": name for name in TOP_LEVEL}},
    package_data={
        "vlprompt": ["py.typed"],
        "vlprompt.reports": ["*.csv", "*.yaml", "*.json"],
        "vlprompt.model": ["*.json", "*.png"],
        "vlprompt.storage": ["*.json"],
        "vlprompt.configs": ["**/*.yaml"],
    },
    include_package_data=False,
)
