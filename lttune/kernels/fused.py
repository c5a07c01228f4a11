"""The register of our GEMM kernels, and what can be asked of their plans."""

from functools import lru_cache

from lttune.core.call import Call
from lttune.core.plan import KernelPlan
from lttune.cuda.driver import Gpu
from lttune.cuda.nvrtc import Build
from lttune.kernels import ampere, decode, hopper
from lttune.kernels.binding import Bound

FAMILIES = {each.name: each for each in (decode.Decode(), hopper.Hopper(), ampere.Ampere())}


@lru_cache(maxsize=4096)
def exists(plan: KernelPlan) -> bool:
    """A cache of another release may name a kernel, or a tile, that this one lacks."""
    family, params = FAMILIES.get(plan.kernel), plan.settings
    if family is None or params.keys() != set(family.names):
        return False
    return all(tuple([params[name] for name in axis.names]) in axis.values for axis in family.axes)


def fits(gpu: Gpu, call: Call, plan: KernelPlan) -> bool:
    return exists(plan) and FAMILIES[plan.kernel].fits(gpu, call, plan.settings)


def could_win(gpu: Gpu, call: Call, plan: KernelPlan) -> bool:
    return fits(gpu, call, plan) and FAMILIES[plan.kernel].could_win(gpu, call, plan.settings)


def estimate(gpu: Gpu, call: Call, plan: KernelPlan) -> float | None:
    return FAMILIES[plan.kernel].estimate(gpu, call, plan.settings)


def hints(gpu: Gpu, call: Call) -> list[KernelPlan]:
    """Likely winners, the default first. There is always one."""
    return [
        KernelPlan.of(family.name, **params)
        for family in sorted(FAMILIES.values(), key=lambda family: family.rank(call))
        for params in family.hints(gpu, call)
        if family.fits(gpu, call, params)
    ]


def build(call: Call, plan: KernelPlan) -> Build:
    return FAMILIES[plan.kernel].build(call, plan.settings)


def bind(gpu: Gpu, call: Call, plan: KernelPlan) -> Bound:
    return FAMILIES[plan.kernel].bind(gpu, call, plan.settings)
