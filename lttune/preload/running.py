"""Running a command with the library preloaded, and reporting what it swapped."""

import ctypes
import os
import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from lttune.errors import FileError, SetupError, file_errors
from lttune.preload.library import library_path
from lttune.preload.program import end_likewise, finished

_ELSEWHERE = "set LTTUNE_KERNEL_DIR to another folder"


def _asked(library: Path, function_name: str, path: Path | str) -> str:
    """The answer of one of the two functions that preload.cpp has for us."""
    try:
        function = ctypes.CDLL(str(library))[function_name]
    except OSError as error:
        raise SetupError(f"cannot load {error}; {_ELSEWHERE}") from None
    function.restype = ctypes.c_char_p
    return os.fsdecode(function(os.fsencode(path))).rstrip()


def _environment(library: Path, cache: Path, tally: Path) -> dict[str, str]:
    # Ours comes last: a sanitizer insists on being first, and others expect to see calls first.
    preloaded = ":".join(filter(None, (os.environ.get("LD_PRELOAD"), str(library))))
    ours = {"LTTUNE_RUN_CACHE": str(cache.absolute()), "LTTUNE_RUN_TALLY": str(tally.absolute())}
    return os.environ | ours | {"LD_PRELOAD": preloaded}


def run_command(cache: Path, arguments: Sequence[str], note: Callable[[str], None]) -> NoReturn:
    """Run the command, give `note` the report, and end this process as the command ended."""
    with file_errors("read", cache):
        if cache.exists() and not cache.is_file():
            raise FileError(f"{cache} is not a regular file, which each process could read anew")
    library = library_path()
    if re.search(r"[ :$]", str(library)):
        raise SetupError(
            f"LD_PRELOAD cannot hold a path with a space, colon or $, such as {library}; "
            f"{_ELSEWHERE}"
        )
    # The library's own reader has the say, as it is the one that the program will use.
    if fault := _asked(library, "lttune_cache_fault", cache):
        raise FileError(fault)
    with file_errors("create", "a temporary file"):
        folder = tempfile.TemporaryDirectory(prefix="lttune-run-", ignore_cleanup_errors=True)
        (tally := Path(folder.name, "tally")).touch()
    environment = _environment(library, cache, tally)
    # If nobody reads stderr any more, that must not change the exit status.
    with folder, finished(arguments, environment) as return_code, suppress(OSError):
        note(_asked(library, "lttune_report", tally))
    end_likewise(return_code)
