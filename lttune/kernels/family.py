"""What each of our GEMM kernels provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Generic, TypeVar

from lttune.core.call import Call
from lttune.core.plan import KernelPlan
from lttune.core.space import Axis, Family
from lttune.cuda.driver import Gpu
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound, gemm_build

Params = Mapping[str, int]
_Call = TypeVar("_Call")


class BaseFamily(ABC, Generic[_Call]):
    """A kernel of cuda_src/. Its first axis is compiled in; any others are read at run time."""

    name: str
    axes: tuple[Axis, ...]

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for axis in self.axes for name in axis.names)

    def params(self, *values: int) -> Params:
        return dict(zip(self.names, values, strict=True))

    @cached_property
    def family(self) -> Family:
        first = self.params(*(value for axis in self.axes for value in axis.values[0]))
        plain = KernelPlan.of(self.name, **first)
        # Where the plainest plan is of no use, the next value of the second axis stands in.
        others = [axis.applied(plain, axis.values[1]) for axis in self.axes[1:2]]
        return Family((plain, *others), self.axes)

    def macros(self, params: Params) -> dict[str, int]:
        return {name: params[name] for name in self.axes[0].names}

    def estimate(self, gpu: Gpu, call: _Call, params: Params) -> float | None:
        """A rough time that ranks this family's plans, if it has a rule for one."""
        return None

    @abstractmethod
    def rank(self, call: _Call) -> int:
        """Of the families that fit a call, the lowest gives the default plan."""

    @abstractmethod
    def fits(self, gpu: Gpu, call: _Call, params: Params) -> bool:
        """Whether it gives the right answer on this call."""

    @abstractmethod
    def could_win(self, gpu: Gpu, call: _Call, params: Params) -> bool:
        """Whether it is worth timing, and no mere copy of another plan on this call."""

    @abstractmethod
    def hints(self, gpu: Gpu, call: _Call) -> list[Params]:
        """The plans that a rule of thumb expects to be fastest, the best first."""

    @abstractmethod
    def build(self, call: _Call, params: Params) -> Build: ...

    @abstractmethod
    def bind(self, gpu: Gpu, call: _Call, params: Params, build: Build) -> Bound: ...


class KernelFamily(BaseFamily[Call]):
    """A file of cuda_src/gemm/."""

    def build(self, call: Call, params: Params) -> Build:
        return gemm_build(call, f"gemm/{self.name}", **self.macros(params))

    def has(self, params: Params) -> bool:
        """A cache of another release may name a tile that this one lacks."""
        return params.keys() == set(self.names) and all(
            tuple([params[name] for name in axis.names]) in axis.values for axis in self.axes
        )
