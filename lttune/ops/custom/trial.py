"""A user's kernel set up for timing and checking, on the user's own arguments and references."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from lttune.cache.entry import Settings
from lttune.core.dtypes import dtype_name
from lttune.core.plan import Fit, KernelPlan, Plan
from lttune.core.problem import Problem
from lttune.core.space import Space
from lttune.cuda import compiling
from lttune.cuda.arrays import device_of
from lttune.cuda.checking import reference
from lttune.cuda.checking.reference import Tolerance, Values
from lttune.cuda.checking.workbench import Workbench
from lttune.cuda.machine import Machine, machine_of
from lttune.errors import ArgumentError, CudaError, TuningError
from lttune.ops.custom.arguments import UserArguments, address_of
from lttune.ops.custom.operation import UserKernel
from lttune.ops.operation import Rig

# The relative tolerance of each float dtype, unless the user gives one. Other dtypes must be equal.
RTOL = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 1e-5, "float64": 1e-12}
# A burst has fewer launches than this, and starts with an empty L2.
_MAX_COPIES, _MAX_COPIED_BYTES = 32, 2**31


class Output(NamedTuple):
    place: int  # Among the arguments.
    expected: Any  # On the GPU, or a contiguous NumPy array.
    tolerance: Tolerance


def checked_output(
    arguments: UserArguments, place: int, expected: Any, rtol: float | None, atol: float
) -> Output:
    import numpy

    if place not in arguments.arrays:
        raise ArgumentError(f"reference names argument {place!r}, which is not an array")
    array, name = arguments.arrays[place], f"the reference of argument {place}"
    if device_of(expected) not in (-1, arguments.device):
        raise ArgumentError(f"{name} is on another GPU")
    if device_of(expected) < 0:
        expected = numpy.asarray(expected, order="C")
    elif address_of(name, expected) == arguments.values[place]:
        raise ArgumentError(f"{name} is that very array; pass a copy")
    if tuple(expected.shape) != tuple(array.shape):
        raise ArgumentError(f"{name} must be {list(array.shape)}, not {list(expected.shape)}")
    dtype, found = dtype_name(array.dtype), dtype_name(expected.dtype)
    if found not in (allowed := list(RTOL) if dtype in RTOL else [dtype]):
        raise ArgumentError(f"{name} must be {' or '.join(allowed)}, not {found}")
    return Output(place, expected, Tolerance(RTOL.get(dtype, 0) if rtol is None else rtol, atol))


@dataclass(frozen=True)
class Trial:
    """A kernel's variants on one set of arguments, for the tuner."""

    kernel: UserKernel
    variants: Sequence[KernelPlan]
    arguments: UserArguments
    outputs: Sequence[Output]
    bytes_moved: float  # 0 if unknown.

    def space(self, machine: Machine, problem: Problem, workspace_bytes: int) -> Space:
        # A variant that does not compile fails again at its launch, where its reason is kept.
        with suppress(CudaError):
            compiling.compile_all(machine.gpu, map(self.kernel.build, self.variants))
        return Space(self.variants, [], lambda plan: Fit() if plan in self.variants else None)

    def rig(self, bench: Workbench, problem: Problem, settings: Settings) -> "_Rig":
        return _Rig(self, bench, problem, settings)


class _Rig(Rig):
    """A variant is checked when its launcher is first asked for, so no wrong one is ever timed."""

    def __init__(
        self, trial: Trial, bench: Workbench, problem: Problem, settings: Settings
    ) -> None:
        self._trial, self._bench, self._problem = trial, bench, problem
        sizes_bytes = {at: int(array.nbytes) for at, array in trial.arguments.arrays.items()}
        all_bytes = max(1, sum(sizes_bytes.values()))
        needed = bench.cold_copies(max(1, int(trial.bytes_moved) or all_bytes))
        copies = min(needed, _MAX_COPIES, 1 + _MAX_COPIED_BYTES // all_bytes)
        self._turns = [trial.arguments.values]
        self._turns += [
            self._copy(turn, sizes_bytes) for turn in range(1, copies) if not settings.warm
        ]
        self._expected = {output.place: self._on_gpu(output) for output in trial.outputs}
        self._verdict = cache(self._judge)

    def _copy(self, turn: int, sizes_bytes: Mapping[int, int]) -> list[Any]:
        values = list(self._trial.arguments.values)
        for at, size in sizes_bytes.items():
            source, values[at] = values[at], self._bench.buffer(f"copy {turn} of {at}", size)
            self._bench.copy(values[at], source, size)
        return values

    def _on_gpu(self, output: Output) -> int:
        if device_of(output.expected) >= 0:
            return address_of("the reference", output.expected)
        return self._bench.upload(f"the reference of argument {output.place}", output.expected)

    def _mismatches(self, output: Output) -> int:
        array = self._trial.arguments.arrays[output.place]
        dtypes = dtype_name(array.dtype), dtype_name(output.expected.dtype)
        count, tolerance = array.nbytes // array.itemsize, output.tolerance
        if dtypes[0] not in RTOL:
            dtypes, count, tolerance = ("int8", "int8"), array.nbytes, Tolerance(0, 0)
        found, expected = map(
            Values, (self._turns[0][output.place], self._expected[output.place]), dtypes
        )
        return reference.mismatches(self._bench, found, expected, count, tolerance)

    def _judge(self, plan: Plan) -> Callable[[int], None] | str:
        """The variant's launcher, or what is wrong with it."""
        bench, arguments = self._bench, self._trial.arguments

        def launch(turn: int) -> None:
            bound.launch(
                bench.stream.ptr, (arguments.given, self._turns[turn % len(self._turns)]), 0
            )

        for output in self._trial.outputs:
            bench.poison(arguments.values[output.place], arguments.arrays[output.place].nbytes)
        try:
            bound = self._trial.kernel.bind(machine_of(bench.gpu), self._problem, plan)
            launch(0)
        except CudaError as error:
            return str(error)
        try:
            wrong = [output.place for output in self._trial.outputs if self._mismatches(output)]
        except CudaError as error:
            raise TuningError(
                f"{plan} faulted, so this process has lost the GPU: {error}"
            ) from None
        return f"argument {wrong[0]} differs from its reference" if wrong else launch

    def launcher(self, plan: Plan) -> Callable[[int], None]:
        if isinstance(verdict := self._verdict(plan), str):
            raise CudaError(verdict)
        return verdict

    def is_right(self, plan: Plan) -> bool:
        """Checked afresh, which gives a variant with a race a second chance to show it."""
        return not isinstance(self._judge(plan), str)
