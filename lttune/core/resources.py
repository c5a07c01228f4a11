"""Where files are: those that ship with the package, and those that a user names."""

import os
from pathlib import Path

from lttune.errors import ArgumentError

FilePath = str | os.PathLike[str]


def data_folder(name: str) -> Path:
    """Return cuda_src, shapes or caches: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def user_path(name: FilePath) -> Path:
    """A name from a user, with `~` as a shell reads it: left as it is if there is no such home."""
    if not isinstance(name, str | os.PathLike) or "\0" in str(name):
        raise ArgumentError(f"{name!r} is not the name of a file")
    return Path(os.path.expanduser(name))  # noqa: PTH111, as Path's raises a RuntimeError.


def cache_path(name: FilePath) -> Path:
    """A cache to read: the user's file or, if there is none, the shipped cache of that name."""
    path = user_path(name)
    shipped = {each.stem: each for each in data_folder("caches").glob("*.csv")}
    return path if os.path.lexists(path) else shipped.get(os.fspath(name), path)


def real_path(path: Path) -> Path:
    """The path without links. On a loop of them, `Path.resolve` would raise a RuntimeError."""
    return Path(os.path.realpath(path))
