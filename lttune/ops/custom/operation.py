"""A user's kernel as an operation. Its plans are its variants, and its call is just a problem."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lttune.core.dtypes import dtype_name
from lttune.core.plan import Fit, KernelPlan, Plan
from lttune.core.problem import USER_KERNEL, Problem
from lttune.cuda import nvrtc
from lttune.cuda.machine import Machine
from lttune.cuda.user_launch import UserFunction, launch_sizes
from lttune.errors import ArgumentError
from lttune.kernels.binding import Bound
from lttune.ops.arguments import MAX_ROWS
from lttune.ops.custom.arguments import Signature
from lttune.ops.operation import Runnable


@dataclass(frozen=True, eq=False)
class UserKernel(Runnable[Problem]):
    source: str
    name: str
    launch: Callable[..., Any]
    dependent: bool
    needs_exact_row = True

    def build(self, plan: KernelPlan) -> nvrtc.Build:
        return nvrtc.Build(self.name, plan.params, self.source)

    def problem(self, signature: Signature) -> Problem:
        """M is the first array's first size. Its variant stands for all that must match."""
        kinds = [(at, dtype_name(dtype), tuple(shape[1:])) for at, dtype, shape in signature]
        source_digest = hashlib.sha256(self.source.encode()).hexdigest()
        digest = hashlib.sha256(f"{source_digest} {kinds}".encode()).hexdigest()[:16]
        rows, *rest = signature[0][2] or (1,)
        m, n = (max(1, min(size, MAX_ROWS)) for size in (rows, math.prod(rest)))
        dtype = kinds[0][1]
        return Problem(m, 1, n, USER_KERNEL, dtype, dtype, f"{self.name.lower()}_{digest}")

    def problems(self, call: Problem) -> Sequence[Problem]:
        return [call]

    def default(self, machine: Machine, call: Problem) -> None:
        """No variant may run before it has been checked."""

    def fit(self, machine: Machine, call: Problem, plan: Plan) -> Fit | None:
        return Fit() if isinstance(plan, KernelPlan) else None

    def bind(self, machine: Machine, call: Problem, plan: Plan) -> Bound:
        """Its launch takes the arguments as they were given, and their values."""
        assert isinstance(plan, KernelPlan), "only a plan that fits is bound"
        function = UserFunction(machine.gpu, self.build(plan), self.dependent)

        def launch(stream: int, arguments: tuple[Sequence[Any], Sequence[Any]], _: int) -> None:
            if (answer := self.launch(plan.settings, *arguments[0])) is None:
                raise ArgumentError(f"launch refuses these arguments for the winner, {plan}")
            function.launch(stream, launch_sizes(answer), arguments[1])

        return Bound(launch)
