"""What each of our GEMM kernels provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property

from lttune.core.plan import KernelPlan
from lttune.cuda.driver import Gpu
from lttune.cuda.kernels import Kernel
from lttune.cuda.nvrtc import Build
from lttune.kernels.call import Addresses, Bound, Call, pack_addresses
from lttune.kernels.space import Axis, Family

Params = Mapping[str, int]


class FusedKernel(ABC):
    """A file of cuda_src/. Its first axis is compiled in; any others are read at run time."""

    name: str
    axes: tuple[Axis, ...]

    @cached_property
    def family(self) -> Family:
        first = {
            n: v for axis in self.axes for n, v in zip(axis.names, axis.values[0], strict=True)
        }
        plain = KernelPlan.of(self.name, **first)
        # Where the plainest plan is of no use, the next value of the second axis stands in.
        others = [axis.applied(plain, axis.values[1]) for axis in self.axes[1:2]]
        return Family((plain, *others), self.axes)

    def knows(self, params: Params) -> bool:
        """Whether these are parameters of this kernel, as a cache of another release may not be."""
        return len(params) == sum(len(axis.names) for axis in self.axes) and all(
            tuple([params.get(name) for name in axis.names]) in axis.values for axis in self.axes
        )

    def build(self, call: Call, params: Params) -> Build:
        return call.build(
            f"gemm/{self.name}", **{name: params[name] for name in self.axes[0].names}
        )

    @abstractmethod
    def fits(self, gpu: Gpu, call: Call, params: Params) -> bool:
        """Whether it gives the right answer on this call."""

    @abstractmethod
    def is_useful(self, gpu: Gpu, call: Call, params: Params) -> bool:
        """Whether it could win, and is no mere copy of another plan on this call."""

    @abstractmethod
    def hints(self, gpu: Gpu, call: Call) -> list[KernelPlan]:
        """The plans that a rule of thumb expects to be fastest, the best first."""

    @abstractmethod
    def bind(self, gpu: Gpu, call: Call, params: Params) -> Bound: ...


def bind_plain(kernel: Kernel, blocks: int, call: Call) -> Bound:
    """Bind a kernel whose only argument is the struct Gemm."""
    launch_kernel, packed = kernel.launcher(blocks), call.packed()

    def launch(stream: int, addresses: Addresses, _scratch: int) -> None:
        launch_kernel(stream, pack_addresses(*addresses) + packed)

    return Bound(launch)
