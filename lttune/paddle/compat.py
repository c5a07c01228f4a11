"""`tune_cublaslt_gemm`, with the arguments of PaddleNLP's function of that name."""

import inspect
import os
import statistics
import warnings
from pathlib import Path
from typing import Any

from lttune.cache import buckets, paddle
from lttune.cache.entry import Settings
from lttune.cache.lookup import load
from lttune.core.problem import Problem, Shape, checked_size
from lttune.core.resources import user_path
from lttune.errors import ArgumentError, CacheWarning
from lttune.ops import GEMM
from lttune.tuning.backends.live import LiveBackend
from lttune.tuning.options import Options
from lttune.tuning.search.race import Races
from lttune.tuning.search.screening import Screening
from lttune.tuning.sweep import run_sweep
from lttune.workloads.grids import grid, paddle_ms

_Job = tuple[list[Shape], Path, bool]


def _sizes(name: str, given: Any) -> list[int]:
    """From a number, a list, or a tensor of Paddle, NumPy or PyTorch."""
    values = given.tolist() if hasattr(given, "tolist") else given
    return [
        checked_size(name, v)
        for v in (values if isinstance(values, list | tuple | range) else [values])
    ]


def _job(
    K: Any,
    N: Any,
    M_start: Any,
    M_end: Any,
    dtype: str,
    is_test: bool,
    is_read_from_file: bool,
    path: str,
) -> _Job:
    ks, ns, first, last = _sizes("K", K), _sizes("N", N), _sizes("M", M_start), _sizes("M", M_end)
    if len(ks) != len(ns) or not ks:
        raise ArgumentError(
            f"K and N are paired by position, but hold {len(ks)} and {len(ns)} values"
        )
    for values in (first, last):
        if len(values) != 1:
            raise ArgumentError(f"M must be one value, an end of the grid, not {values}")
    if first > last:
        raise ArgumentError(f"M_start = {first[0]} is above M_end = {last[0]}")
    if dtype != "int8":
        raise ArgumentError(f"dtype must be 'int8', not {dtype!r}")
    if bool(is_test) == bool(is_read_from_file):
        raise ArgumentError("exactly one of is_test and is_read_from_file must be true")
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ArgumentError(f"path must name a file, not {path!r}")
    return (
        grid(paddle_ms(first[0], last[0]), zip(ks, ns, strict=True)),
        user_path(path),
        bool(is_test),
    )


def _job_from_one(
    M: Any, K: Any, N: Any, dtype: str, is_test: bool, is_read_from_file: bool, path: str
) -> _Job:
    return _job(K, N, 1, M, dtype, is_test, is_read_from_file, path)


def parse_arguments(*args: Any, **kwargs: Any) -> _Job:
    has_range = len(args) + len(kwargs) == 8 or kwargs.keys() & {"M_start", "M_end"}
    form: Any = _job if has_range else _job_from_one
    try:
        inspect.signature(form).bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(
            f"{error}; tune_cublaslt_gemm takes (M, K, N) or (K, N, M_start, M_end), "
            "and then dtype, is_test, is_read_from_file and path"
        ) from None
    job: _Job = form(*args, **kwargs)
    return job


def search(shapes: list[Shape], path: Path, options: Options) -> dict[tuple[int, int, int], float]:
    earlier = paddle.rows_at(path)
    found = paddle.tuned_rows(run_sweep(shapes, None, options, [row.problem for row in earlier]))
    written = paddle.paddle_rows(found)
    # An earlier row below a new one in its bucket would be taken first, and fix the whole bucket.
    new_m = {(row.k, row.n, buckets.bucket(row.m)): row.m for row in written}
    others = [row for row in earlier if row.m > new_m.get((row.k, row.n, buckets.bucket(row.m)), 0)]
    paddle.write_paddle([*written, *others], path)
    for caution in paddle.losses(written):
        warnings.warn(caution, CacheWarning, stacklevel=3)
    return {(row.m, row.k, row.n): row.time_ms for row in found}


def _time_stored(shapes: list[Shape], path: Path) -> dict[tuple[int, int, int], float]:
    stored, backend, times = load(path), LiveBackend(Settings()), {}
    for shape in shapes:
        problem = Problem(shape.m, shape.k, shape.n)
        entry = stored.lookup(shape.m, shape.k, shape.n)
        with backend.open(problem) as track:
            screening = Screening(track)
            plan, label = screening.default, "no stored algorithm runs here; default "
            if entry and screening.runs(entry.plan) and track.is_right(entry.plan):
                plan, label = entry.plan, ""
            results = Races(track, screening.best_ms).duel(plan, plan)
            time_ms = statistics.median(results.times[plan])
        times[shape.m, shape.k, shape.n] = time_ms
        print(f"{problem}: {time_ms:.5f} ms, {label}{plan}")
    return times


def tune_cublaslt_gemm(*args: Any, **kwargs: Any) -> dict[tuple[int, int, int], float]:
    """Tune int8 GEMMs into a file for Paddle, or time those of such a file. Either form works:

        tune_cublaslt_gemm(M, K, N, dtype, is_test, is_read_from_file, path)
        tune_cublaslt_gemm(K, N, M_start, M_end, dtype, is_test, is_read_from_file, path)

    K and N are paired by position; M runs over Paddle's grid. `is_test` searches, and replaces
    these shapes' rows in `path` by one for each of Paddle's buckets. `is_read_from_file` runs
    the stored algorithms and prints their times. Returns milliseconds by (m, k, n).
    """
    shapes, path, is_test = parse_arguments(*args, **kwargs)
    return (
        search(shapes, path, Options(Settings(), ops=(GEMM.name,)))
        if is_test
        else _time_stored(shapes, path)
    )
