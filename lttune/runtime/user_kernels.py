"""`Kernel`: a user's own CUDA kernel on lttune's tuner, cache and runtime."""

import itertools
import math
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from lttune.cache.entry import Entry, Settings
from lttune.cache.lookup import Cache
from lttune.cache.writing import CacheFile
from lttune.core.plan import KernelPlan, Plan
from lttune.core.resources import user_path
from lttune.cuda import driver
from lttune.cuda.machine import machine_of
from lttune.errors import ArgumentError, CacheWarning
from lttune.kernels.binding import Bound
from lttune.ops.custom.arguments import Signature, UserArguments
from lttune.ops.custom.operation import UserKernel
from lttune.ops.custom.trial import Trial, checked_output
from lttune.ops.operation import Goal
from lttune.runtime.caches import CacheInUse, cache_in_use, kept_until_reload, rows_of
from lttune.runtime.choice import choose, log_choice
from lttune.tuning.backends.backend import Failure
from lttune.tuning.backends.live import LiveBackend
from lttune.tuning.search.experience import Experience
from lttune.tuning.search.tuner import Tuner

# Every variant is compiled, which takes about a second of one core.
MAX_VARIANTS = 1024


@dataclass(frozen=True)
class Variant:
    """One that failed has no figures. The rates also need `bytes_moved` and `operations`."""

    params: dict[str, int]
    time_ms: float | None = None
    gb_per_s: float | None = None
    tflops: float | None = None
    failure: str | None = None

    def __str__(self) -> str:
        params = " ".join(f"{name}={value}" for name, value in self.params.items())
        if self.time_ms is None:
            return f"{'failed':>13}  {params}: {self.failure}"
        rates = (self.gb_per_s, "{:6.0f} GB/s"), (self.tflops, "{:7.2f} TFLOP/s")
        figures = (form.format(rate) for rate, form in rates if rate)
        return "  ".join([f"{1e3 * self.time_ms:10.1f} us", *figures, params])


@dataclass(frozen=True)
class Report:
    """`variants` has the winner first, then the others by their time. It prints as a table."""

    variants: list[Variant]

    def __str__(self) -> str:
        return "\n".join(map(str, self.variants))


def _identifier(what: str, name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
        raise ArgumentError(f"{what} must be a C identifier, not {name!r}")
    return name


def _grid(name: str, space: Mapping[str, Iterable[int]]) -> list[KernelPlan]:
    if not isinstance(space, Mapping):
        raise ArgumentError(f"space must map each macro's name to its values, not be {space!r}")
    axes = []
    for macro, given in space.items():
        values = (
            list(itertools.islice(given, MAX_VARIANTS + 1)) if isinstance(given, Iterable) else []
        )
        if not values or not all(isinstance(value, Integral) for value in values):
            raise ArgumentError(f"space[{macro!r}] must list whole numbers, not {given!r}")
        axes.append([(_identifier("a key of space", macro), int(v)) for v in dict.fromkeys(values)])
    if math.prod(map(len, axes)) > MAX_VARIANTS:
        raise ArgumentError(f"space has over {MAX_VARIANTS} variants, which is the limit")
    return [KernelPlan(name, tuple(sorted(params))) for params in itertools.product(*axes)]


@kept_until_reload
def _bound(kernel: UserKernel, device: int, arrays: Signature, in_use: CacheInUse) -> Bound:
    machine, call, rows = (
        machine_of(driver.get_gpu(device)),
        kernel.problem(arrays),
        rows_of(in_use),
    )
    choice = choose(kernel, call, rows, machine)
    log_choice(choice, rows)
    return kernel.bind(machine, call, choice.plan)


class Kernel:
    """CUDA source with an `extern "C"` kernel called `name`, and the macros to try on it.

    Every combination of the values in `space` is a variant. `launch(params, *arguments)` returns
    its (grid, block) or (grid, block, shared bytes), or None if it cannot take these arguments.
    From sm_90 on, a `dependent` kernel may start before the one ahead of it has ended, so it must
    run griddepcontrol.wait before it touches memory.
    """

    def __init__(
        self,
        source: str,
        name: str,
        space: Mapping[str, Iterable[int]],
        launch: Callable[..., Any],
        *,
        dependent: bool = False,
    ) -> None:
        if not isinstance(source, str) or not callable(launch):
            raise ArgumentError("source must be the text of the kernel, and launch a function")
        self._kernel = UserKernel(source, _identifier("name", name), launch, bool(dependent))
        self._variants = _grid(name, space)
        self._tuned: Cache | None = None

    def tune(
        self,
        *arguments: Any,
        reference: Mapping[int, Any],
        bytes_moved: float = 0,
        operations: float = 0,
        rtol: float | None = None,
        atol: float = 0,
        path: str | os.PathLike[str] | None = None,
        warm: bool = False,
    ) -> Report:
        """Check and time every variant. The winner is kept for later calls, and added to `path`.

        `reference` maps the place of each output among the arguments to its right values, as any
        library's array. The outputs are overwritten, and the kernel must not read them.

        `rtol` defaults to 2^-7 for bfloat16, 2^-10 for float16, 1e-5 for float32 and 1e-12 for
        float64. Other dtypes must be equal, and NaN always fails.

        The winner is keyed on the source, and on each array's dtype and its sizes after the first.
        Numbers and `launch` are not in the key.
        """
        given, kernel = UserArguments(arguments), self._kernel
        if not isinstance(reference, Mapping) or not reference:
            raise ArgumentError("reference must map each output's place to its right values")
        amounts = {
            "bytes_moved": bytes_moved,
            "operations": operations,
            "rtol": rtol or 0,
            "atol": atol,
        }
        for name, amount in amounts.items():
            if not isinstance(amount, Real) or not 0 <= float(amount) < math.inf:
                raise ArgumentError(f"{name} must be a number of zero or more, not {amount!r}")
        outputs = [checked_output(given, *item, rtol, atol) for item in reference.items()]
        file = CacheFile(user_path(path)) if path else None
        if file:
            file.tidy()
        plans = [p for p in self._variants if kernel.launch(p.settings, *arguments) is not None]
        if not plans:
            raise ArgumentError("launch returned None for every variant")

        trial = Trial(kernel, plans, given, outputs, bytes_moved)
        problem = kernel.problem(given.signature)
        with driver.get_gpu(given.device).active():
            driver.call("cuCtxSynchronize")  # The tuner has a stream of its own.
            backend = LiveBackend(Settings(0, bool(warm), exhaustive=True), lambda _: trial)
            tuned = Tuner(backend, True, Experience()).tune(problem, [Goal()])
        if tuned.is_disturbed:
            message = f"the timings of {kernel.name} were erratic; tune it again on an idle GPU"
            warnings.warn(message, CacheWarning, stacklevel=2)
        if file:
            file.append(tuned.entries)
        self._tuned = Cache([*(self._tuned or ()), *tuned.entries])
        return _report(tuned.entries[0], tuned.results, bytes_moved, operations)

    def __call__(self, *arguments: Any, cache: Cache | None = None) -> None:
        """Launch the winner on the current stream of the first array's library.

        It is that of `cache`, else of this object's own tuning, else of the file in LTTUNE_CACHE.
        """
        in_use, given = (
            cache_in_use(self._tuned if cache is None else cache),
            UserArguments(arguments),
        )
        bound = _bound(self._kernel, given.device, given.signature, in_use)
        with driver.get_gpu(given.device).active():
            bound.launch(given.stream(), (arguments, given.values), 0)


def _report(
    winner: Entry, results: Mapping[Plan, float | Failure], bytes_moved: float, operations: float
) -> Report:
    def variant(plan: Plan) -> Variant:
        if isinstance(result := results[plan], Failure):
            return Variant(plan.settings, failure=result.reason)
        rates = bytes_moved / result / 1e6, operations / result / 1e9
        return Variant(plan.settings, result, rates[0] or None, rates[1] or None)

    others = (variant(plan) for plan in results if plan != winner.plan)
    return Report([variant(winner.plan), *sorted(others, key=lambda v: v.time_ms or math.inf)])
