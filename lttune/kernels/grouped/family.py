"""What the grouped kernels have in common."""

from lttune.core.grouped_call import GroupedCall
from lttune.core.scheme import ROW_BYTES
from lttune.cuda.driver import Gpu
from lttune.cuda.nvrtc import Build
from lttune.kernels.binding import gemm_build, gemm_fields
from lttune.kernels.family import BaseFamily, Params


class GroupedFamily(BaseFamily[GroupedCall]):
    """A file of cuda_src/gather/. It has so few plans that its hints are all that could win."""

    def build(self, call: GroupedCall, params: Params) -> Build:
        return gemm_build(call.first, f"gather/{self.name}", **self.macros(params))

    def tiles(self, dtype: str) -> list[Params]:
        return [self.params(*tile) for tile in self.axes[0].values if dtype == "int8"]

    def hints(self, gpu: Gpu, call: GroupedCall) -> list[Params]:
        return [params for params in self.tiles(call.dtype) if self.could_win(gpu, call, params)]


def has_aligned_experts(call: GroupedCall) -> bool:
    is_aligned = call.first.inputs_are_aligned and not call.w_group_stride % ROW_BYTES
    return call.is_routed and is_aligned


def grouped_fields(call: GroupedCall) -> dict[str, int]:
    slots_per_row = call.pairs // call.first.m if call.is_routed else 1
    return gemm_fields(call.first) | {"m": call.out_rows, "slots_per_row": slots_per_row}
