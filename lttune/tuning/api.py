"""`lttune.tune`: the command line's sweep, as a function."""

from collections.abc import Iterable, Sequence
from typing import Any

from lttune.cache.entry import DEFAULT_WORKSPACE_BYTES, Settings
from lttune.cache.lookup import Cache
from lttune.core.dtypes import dtype_name
from lttune.core.problem import Shape
from lttune.core.resources import FilePath, user_path
from lttune.core.variant import asked_variant, checked_form
from lttune.errors import ArgumentError
from lttune.ops import NAMES
from lttune.tuning.options import Options
from lttune.tuning.sweep import run_sweep
from lttune.workloads.grids import check_count


def _shapes(given: Iterable[Sequence[int]], form: tuple[str, str, str]) -> list[Shape]:
    shapes = []
    for item in given:
        try:
            m, k, n = item
        except (TypeError, ValueError):
            raise ArgumentError(f"shapes must be a list of (m, k, n), but holds {item!r}") from None
        shapes.append(Shape.checked(m, k, n, *form))
        check_count(len(shapes))
    return shapes


def tune(
    shapes: Iterable[Sequence[int]],
    *,
    path: FilePath | None = None,
    op: str | None = None,
    out_dtype: Any = "bfloat16",
    constant_weights: bool = False,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
    warm: bool = False,
    exhaustive: bool = False,
    force: bool = False,
    trials: FilePath | None = None,
    replay: FilePath | None = None,
    dtype: Any = "int8",
    bias: bool = False,
    scales: str = "tensor",
    groups: int | None = None,
    experts: int | None = None,
) -> Cache:
    """Tune each (m, k, n) on the current GPU, and return the cache.

    With `path`, rows reach that file as each shape ends, and shapes that it already holds are
    skipped. Without `op`, every operation that can run the shapes is tuned. The other arguments
    are the flags of `lttune tune`. A shape that cannot be tuned is skipped with a warning.
    """
    options = Options(
        Settings(workspace_bytes, bool(warm), bool(exhaustive)),
        ops=NAMES if op is None else (op,),
        out_dtype=dtype_name(out_dtype),
        constant_weights=constant_weights,
        force=force,
        trials=user_path(trials) if trials else None,
        replay=user_path(replay) if replay else None,
    )
    form = checked_form(dtype, "", asked_variant(bias, scales, groups, experts))
    return Cache(run_sweep(_shapes(shapes, form), user_path(path) if path else None, options))
