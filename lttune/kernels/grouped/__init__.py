"""The register of the kernels of cuda_src/gather/, and what can be asked of their plans."""

from lttune.core.grouped_call import GroupedCall
from lttune.core.plan import KernelPlan, Plan
from lttune.cuda.driver import Gpu
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import Bound
from lttune.kernels.grouped import decode, gather, hopper, route

_ALL = hopper.HopperExperts(), gather.Gather(), decode.DecodeExperts()
FAMILIES = {family.name: family for family in _ALL}


def exists(dtype: str, plan: Plan) -> bool:
    return plan.family in FAMILIES and plan.settings in FAMILIES[plan.family].tiles(dtype)


def fits(gpu: Gpu, call: GroupedCall, plan: Plan) -> bool:
    return exists(call.dtype, plan) and FAMILIES[plan.family].fits(gpu, call, plan.settings)


def hints(gpu: Gpu, call: GroupedCall) -> list[Plan]:
    """All that could win, the default first."""
    return [
        KernelPlan.of(family.name, **params)
        for family in sorted(_ALL, key=lambda family: family.rank(call))
        for params in family.hints(gpu, call)
        if family.fits(gpu, call, params)
    ]


def builds(call: GroupedCall, plan: Plan) -> tuple[Build, ...]:
    return FAMILIES[plan.family].build(call, plan.settings), *[route.BUILD] * call.is_routed


def bind(gpu: Gpu, call: GroupedCall, plan: Plan) -> Bound:
    return FAMILIES[plan.family].bind(gpu, call, plan.settings, builds(call, plan)[0])
