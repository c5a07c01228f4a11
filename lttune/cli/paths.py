"""The type of every flag that names a file."""

from pathlib import Path
from typing import Any

import click

from lttune.core.resources import FilePath, user_path


class _UserFile(click.Path):
    """A shell leaves the `~` of `--output=~/cache.csv` to us."""

    def convert(self, value: FilePath, *context: Any, **named: Any) -> Any:
        return super().convert(user_path(value), *context, **named)


FILE = _UserFile(dir_okay=False, path_type=Path)
