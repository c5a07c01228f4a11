"""The register of our GEMM kernels, and what can be asked of their plans.

The families see only int8 rows that start on 16 bytes. Other rows are copied first.
"""

from functools import lru_cache

from lttune.core.call import Call, for_any_m
from lttune.core.plan import KernelPlan
from lttune.cuda.driver import FIRST_ARCH_WITH_FUSED_KERNELS, Gpu
from lttune.cuda.nvrtc import Build
from lttune.kernels import ampere, decode, hopper, plain, realign
from lttune.kernels.binding import Bound

_ALL = decode.Decode(), hopper.Hopper(), ampere.Ampere(), plain.Plain()
FAMILIES = {family.name: family for family in _ALL}


@lru_cache(maxsize=4096)
def exists(plan: KernelPlan) -> bool:
    return plan.kernel in FAMILIES and FAMILIES[plan.kernel].has(plan.settings)


def fits(gpu: Gpu, call: Call, plan: KernelPlan) -> bool:
    call = realign.after_copying(call)
    return exists(plan) and FAMILIES[plan.kernel].fits(gpu, call, plan.settings)


def could_win(gpu: Gpu, call: Call, plan: KernelPlan) -> bool:
    return fits(gpu, call, plan) and FAMILIES[plan.kernel].could_win(gpu, call, plan.settings)


def estimate(gpu: Gpu, call: Call, plan: KernelPlan) -> float | None:
    return FAMILIES[plan.kernel].estimate(gpu, call, plan.settings)


def hints(gpu: Gpu, call: Call) -> tuple[KernelPlan, ...]:
    """Likely winners, the default first. For int8 there is always one.

    Ranking takes a millisecond, and a server meets thousands of M. Tiles are multiples of these
    steps, so those M that round up alike share a ranking.
    """
    step = 8 if call.m <= 256 else 32 if call.m <= 1024 else 64
    return _hints(gpu, Call(call.m + -call.m % step, *realign.after_copying(call)[1:]))


@lru_cache(maxsize=4096)
def _hints(gpu: Gpu, call: Call) -> tuple[KernelPlan, ...]:
    return tuple(
        _shared(KernelPlan.of(family.name, **params))
        for family in sorted(_ALL, key=lambda family: family.rank(call))
        for params in family.hints(gpu, call)
        if family.fits(gpu, call, params)
    )


@lru_cache(maxsize=4096)
def _shared(plan: KernelPlan) -> KernelPlan:
    """The rankings hold each plan once between them."""
    return plan


def general(gpu: Gpu) -> KernelPlan:
    """The plan that fits every call, at a fair speed whatever its M."""
    return ampere.GENERAL if gpu.arch >= FIRST_ARCH_WITH_FUSED_KERNELS else plain.PLAIN


@for_any_m
def builds(call: Call, plan: KernelPlan) -> tuple[Build, ...]:
    """The GEMM's own comes first."""
    copies = [realign.BUILD] * bool(realign.copied(call))
    return FAMILIES[plan.kernel].build(call, plan.settings), *copies


def bind(gpu: Gpu, call: Call, plan: KernelPlan) -> Bound:
    family, (build, *copies) = FAMILIES[plan.kernel], builds(call, plan)
    if not copies:
        return family.bind(gpu, call, plan.settings, build)
    return realign.bind(
        gpu, call, family.bind(gpu, realign.after_copying(call), plan.settings, build)
    )
