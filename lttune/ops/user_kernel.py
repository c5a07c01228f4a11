"""A user's kernel as an operation. Its plans are its variants, and its call is just a problem."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from lttune.cuda import nvrtc
from lttune.cuda.driver import Gpu
from lttune.cuda.user_launch import UserFunction, launch_sizes
from lttune.errors import ArgumentError
from lttune.ops.call import Bound
from lttune.plan import KernelPlan, Plan
from lttune.problem import Problem


@dataclass(frozen=True, eq=False)
class UserKernel:
    source: str
    name: str
    launch: Callable[..., Any]
    dependent: bool
    needs_exact_row = True

    def build(self, plan: KernelPlan) -> nvrtc.Build:
        return nvrtc.Build(self.name, plan.params, self.source)

    def problems(self, call: Problem) -> Sequence[Problem]:
        return [call]

    def default(self, gpu: Gpu, call: Problem) -> None:
        """No variant may run before it has been checked."""

    def bind(self, gpu: Gpu, call: Problem, plan: Plan) -> Bound | None:
        """Its launch takes the arguments as they were given, and their values."""
        if not isinstance(plan, KernelPlan):
            return None
        function = UserFunction(gpu, self.build(plan), self.dependent)

        def launch(stream: int, arguments: tuple[Sequence[Any], Sequence[Any]], _: int) -> None:
            if (answer := self.launch(plan.settings, *arguments[0])) is None:
                raise ArgumentError(f"launch refuses these arguments for the winner, {plan}")
            function.launch(stream, launch_sizes(answer), arguments[1])

        return Bound(launch)
