"""The data folders that ship with the package."""

from pathlib import Path


def data_folder(name: str) -> Path:
    """Return cuda_src, shapes or caches: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
