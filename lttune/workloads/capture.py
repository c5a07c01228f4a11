"""Running a program with cuBLASLt's log on, and counting the shapes of all its processes.

The library opens its log at its first call and flushes every record, so a killed process loses
nothing. A child forked after that call writes to its parent's file, any other to its own.
"""

import itertools
import os
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from lttune.core.problem import Shape
from lttune.errors import CacheWarning, FileError, file_errors
from lttune.workloads.calls import tunable_shapes
from lttune.workloads.command import Command
from lttune.workloads.cublaslt_log import traced_calls

_HEADER = "M,K,N,dtype,count"
_FLOAT_HEADER = f"{_HEADER},outDtype,variant"
_LOG_VARIABLES = ("CUBLASLT_LOG_LEVEL", "CUBLASLT_LOG_MASK", "CUBLASLT_LOG_FILE")
_TRACE_LEVEL = "2"
# The library says nothing when a write fails, so a disk this full is the only sign.
_FULL_DISK_BYTES = 2**20
# Logs this large take long enough to read that silence would look like a hang.
_SLOW_LOG_BYTES = 10**8
_SOURCE = "the command"


def capture_shapes(
    arguments: Sequence[str],
    output: Path,
    write: Callable[[Path, str], None],
    note: Callable[[str], None],
) -> str | None:
    """Have `write` put a command's shapes in `output`. If the command failed, return how."""
    _check_replaceable(output)
    command = Command(arguments)
    # To the very end: one Ctrl-C too many must not cost the shapes of a long run.
    with command.taking_signals():
        with file_errors("create", "a temporary folder"):
            # A process that outlives the command may be creating its log as we remove the folder.
            logs = tempfile.TemporaryDirectory(prefix="lttune-logs-", ignore_cleanup_errors=True)
        with logs as folder:
            failure = command.run(_environment(folder))
            try:
                shapes = _logged_shapes(Path(folder), note)
            except FileError as error:
                message = f"{error}. {output} was not written"
                raise FileError(f"{failure}, and {message}" if failure else message) from None
        _write_counts(shapes, output, write)
    note(f"Wrote {output}. Shapes: {len(shapes)}; calls: {shapes.total()}")
    return failure


def _environment(folder: str) -> dict[str, str]:
    if theirs := [name for name in _LOG_VARIABLES if os.environ.get(name)]:
        message = f"capture needs cuBLASLt's log for itself, and overrides {', '.join(theirs)}"
        warnings.warn(message, CacheWarning, stacklevel=3)
    kept = {name: value for name, value in os.environ.items() if name not in _LOG_VARIABLES}
    # The name is a printf format that gets the process ID. Opening a log empties it, so
    # processes cannot share one name.
    pattern = f"{folder.replace('%', '%%')}/%i.log"
    return kept | {"CUBLASLT_LOG_LEVEL": _TRACE_LEVEL, "CUBLASLT_LOG_FILE": pattern}


def _logged_shapes(folder: Path, note: Callable[[str], None]) -> Counter[Shape]:
    with file_errors("read the logs in", folder):
        logs = sorted(folder.iterdir())
        size_bytes = sum(log.stat().st_size for log in logs)
        is_full = shutil.disk_usage(folder).free < _FULL_DISK_BYTES
    if is_full:
        message = f"{folder.parent} is full, so calls may be missing; set TMPDIR to a larger disk"
        warnings.warn(message, CacheWarning, stacklevel=3)
    if not logs:
        raise FileError(
            f"{_SOURCE} made no cuBLASLt call. Calls are not seen in a container that it starts, "
            "or if it clears or sets the CUBLASLT_LOG_* variables"
        )
    if size_bytes > _SLOW_LOG_BYTES:
        note(f"Reading {size_bytes / 1e9:.1f} GB of logs")
    calls = itertools.chain.from_iterable(map(traced_calls, logs))
    if (first := next(calls, None)) is None:
        raise FileError(f"{_SOURCE} used cuBLASLt, but ran no matmul with it")
    return tunable_shapes(itertools.chain([first], calls), _SOURCE)


def _check_replaceable(path: Path) -> None:
    """Only an earlier capture may be replaced; any other list of shapes may be someone's work."""
    if path.suffix == ".gz":
        raise FileError(f"cannot write {path}: the shapes are plain text, so leave out the .gz")
    with file_errors("read", path):
        if not path.exists():
            return
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            first_line = file.readline(len(_FLOAT_HEADER) + 1)
    if first_line and first_line.rstrip("\n") not in (_HEADER, _FLOAT_HEADER):
        raise FileError(
            f"{path} exists and is not an earlier capture, whose header is {_HEADER}. "
            "It was left as it is; choose another output file"
        )


def _write_counts(shapes: Counter[Shape], path: Path, write: Callable[[Path, str], None]) -> None:
    """Most frequent first. Ties go by size, so that equal runs give equal files."""
    ranked = sorted(shapes, key=lambda s: (-shapes[s], s.m, s.k, s.n, s.form))
    header = _FLOAT_HEADER if any(shape.out_dtype for shape in shapes) else _HEADER
    rows = [(s.m, s.k, s.n, s.dtype, shapes[s], s.out_dtype, s.variant) for s in ranked]
    lines = [header, *(",".join(map(str, row[: header.count(",") + 1])) for row in rows)]
    text = "".join(f"{line}\n" for line in lines)
    try:
        # The command may have run for hours, and have written to this very path.
        _check_replaceable(path)
        write(path, text)
    except FileError as error:
        with (
            file_errors(f"write {path} or", "a temporary file"),
            tempfile.NamedTemporaryFile("w", prefix="shapes-", suffix=".csv", delete=False) as file,
        ):
            file.write(text)
        raise FileError(f"{error}. The shapes are in {file.name} instead") from None
