"""The data folders that ship with the package."""

import os
from pathlib import Path


def data_folder(name: str) -> Path:
    """Return cuda_src, shapes or caches: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def real_path(path: Path) -> Path:
    """The path without links. On a loop of them, `Path.resolve` would raise a RuntimeError."""
    return Path(os.path.realpath(path))
