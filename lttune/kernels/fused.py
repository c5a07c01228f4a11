"""Our kernels as plans, and the rule that picks one when nothing was tuned."""

from dataclasses import replace

from lttune.core.plan import KernelPlan
from lttune.cuda.driver import Gpu
from lttune.cuda.nvrtc import Build
from lttune.kernels.ampere import Ampere
from lttune.kernels.call import Bound, Call
from lttune.kernels.decode import Decode
from lttune.kernels.family import FusedKernel
from lttune.kernels.hopper import Hopper, estimate_cycles

KERNELS: dict[str, FusedKernel] = {kernel.name: kernel for kernel in (Decode(), Hopper(), Ampere())}
# Above this M, every block of the decode kernel reading all of x costs more than it saves.
_DECODE_MAX_M = 8
# Estimates that are closer than this factor decide nothing.
_ESTIMATE_SLACK = 1.1


def fits(gpu: Gpu, call: Call, plan: KernelPlan) -> bool:
    kernel, params = KERNELS.get(plan.kernel), plan.settings
    return kernel is not None and kernel.knows(params) and kernel.fits(gpu, call, params)


def is_useful(gpu: Gpu, call: Call, plan: KernelPlan) -> bool:
    return KERNELS[plan.kernel].is_useful(gpu, call, plan.settings)


def hints(gpu: Gpu, call: Call) -> list[KernelPlan]:
    """Likely winners, the default first. There is always one."""
    order = "decode", "hopper", "ampere"
    if call.geometry.m > _DECODE_MAX_M:
        order = "hopper", "decode", "ampere"
    return [
        plan for name in order for plan in KERNELS[name].hints(gpu, call) if fits(gpu, call, plan)
    ]


def leaves_sms_idle(gpu: Gpu, call: Call, plan: KernelPlan, tuned_m: int, speedup: float) -> bool:
    """Whether a tile that filled its waves at `tuned_m` now wastes more than it gained there."""
    if plan.kernel != Hopper.name or not fits(gpu, call, plan):
        return False
    g = call.geometry
    cycles = estimate_cycles(gpu, g, plan.settings)
    tuned_cycles = estimate_cycles(gpu, replace(g, m=tuned_m), plan.settings)
    # This settles most calls, and saves the milliseconds that finding the default takes.
    if cycles / g.m <= _ESTIMATE_SLACK * tuned_cycles / tuned_m:
        return False
    if (default := hints(gpu, call)[0]).kernel != Hopper.name:
        return False
    return cycles > _ESTIMATE_SLACK * speedup * estimate_cycles(gpu, g, default.settings)


def build(call: Call, plan: KernelPlan) -> Build:
    return KERNELS[plan.kernel].build(call, plan.settings)


def bind(gpu: Gpu, call: Call, plan: KernelPlan) -> Bound | None:
    return KERNELS[plan.kernel].bind(gpu, call, plan.settings) if fits(gpu, call, plan) else None
