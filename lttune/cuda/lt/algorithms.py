"""cuBLASLt's algorithms: which exist, what each can do, and the way to and from a plan."""

import ctypes
from ctypes import byref, c_int, c_int32, c_size_t, c_uint16, c_uint32, sizeof
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from lttune.core.dtypes import FP8
from lttune.core.plan import LtPlan, RawAlgorithm
from lttune.cuda.driver import Gpu
from lttune.cuda.lt import cublaslt
from lttune.cuda.lt.cublaslt import Algo, Capability, ComputeType, Config, DataType, Reduction

DATA_TYPES = {
    "int8": DataType.R_8I,
    "int32": DataType.R_32I,
    "bfloat16": DataType.R_16BF,
    "float16": DataType.R_16F,
    "float32": DataType.R_32F,
    FP8: DataType.R_8F_E4M3,
}
ALL_REDUCTIONS = sum(Reduction)
_MAX_IDS = 256

_ATTRIBUTES: dict[str, tuple[Config, type[c_int32 | c_uint16]]] = {
    "algo_id": (Config.ID, c_int32),
    "tile": (Config.TILE_ID, c_int32),
    "split_k": (Config.SPLITK_NUM, c_int32),
    "reduction": (Config.REDUCTION_SCHEME, c_int32),
    "swizzle": (Config.CTA_SWIZZLING, c_int32),
    "custom_option": (Config.CUSTOM_OPTION, c_int32),
    "stages": (Config.STAGES_ID, c_int32),
    "inner_shape": (Config.INNER_SHAPE_ID, c_uint16),
    "cluster_shape": (Config.CLUSTER_SHAPE_ID, c_uint16),
}


class Types(NamedTuple):
    """The dtypes of the inputs and the output. Each pair has its own algorithms."""

    dtype: str = "int8"
    out_dtype: str = "int32"

    @property
    def sums(self) -> tuple[ComputeType, DataType]:
        if self.dtype == "int8":
            return ComputeType.COMPUTE_32I, DataType.R_32I
        return ComputeType.COMPUTE_32F, DataType.R_32F

    @property
    def arguments(self) -> tuple[int, ...]:
        """Compute, scale, A, B, C and D."""
        return *self.sums, *[DATA_TYPES[self.dtype]] * 2, *[DATA_TYPES[self.out_dtype]] * 2

    @property
    def reductions(self) -> int:
        """A mask of the schemes that lose no precision. Two of them add in the output's dtype."""
        return ALL_REDUCTIONS if self.dtype == "int8" else Reduction.COMPUTE_TYPE.value


INT8 = Types()


@dataclass(frozen=True)
class Capabilities:
    tiles: tuple[int, ...]
    stages: tuple[int, ...]
    reductions: tuple[int, ...]
    splits_k: bool
    max_swizzle: int
    max_custom_option: int
    input_alignment_bytes: int
    output_alignment_bytes: int


@cache
def algorithm_ids(gpu: Gpu, types: Types) -> tuple[int, ...]:
    ids, count = (c_int * _MAX_IDS)(), c_int()
    arguments = cublaslt.handle(gpu), *types.arguments, _MAX_IDS, ids, byref(count)
    cublaslt.call("cublasLtMatmulAlgoGetIds", *arguments, about=types.dtype)
    return tuple(ids[: count.value])


@cache
def _fresh_algo(gpu: Gpu, algo_id: int, types: Types) -> Algo | None:
    algo = Algo()
    arguments = cublaslt.handle(gpu), *types.arguments, algo_id, byref(algo)
    known = cublaslt.attempt("cublasLtMatmulAlgoInit", *arguments, about=f"algorithm {algo_id}")
    return algo if known else None


@cache
def capabilities(gpu: Gpu, algo_id: int, types: Types) -> Capabilities | None:
    if (algo := _fresh_algo(gpu, algo_id, types)) is None:
        return None

    def values(capability: Capability) -> tuple[int, ...]:
        function, size = "cublasLtMatmulAlgoCapGetAttribute", c_size_t()
        about = f"{capability.name} of algorithm {algo_id}"
        cublaslt.call(function, byref(algo), capability, None, 0, size, about=about)
        found = (c_uint32 * (size.value // sizeof(c_uint32)))()
        if found:
            cublaslt.call(function, byref(algo), capability, found, size.value, size, about=about)
        return tuple(found) or (0,)

    mask = values(Capability.REDUCTION_SCHEME_MASK)[0] & types.reductions
    inputs = values(Capability.MIN_ALIGNMENT_A_BYTES) + values(Capability.MIN_ALIGNMENT_B_BYTES)
    outputs = values(Capability.MIN_ALIGNMENT_C_BYTES) + values(Capability.MIN_ALIGNMENT_D_BYTES)
    return Capabilities(
        tiles=values(Capability.TILE_IDS),
        stages=values(Capability.STAGES_IDS),
        reductions=tuple(scheme.value for scheme in Reduction if scheme & mask),
        splits_k=bool(values(Capability.SPLITK_SUPPORT)[0]),
        max_swizzle=values(Capability.CTA_SWIZZLING_SUPPORT)[0],
        max_custom_option=values(Capability.CUSTOM_OPTION_MAX)[0],
        input_alignment_bytes=max(inputs),
        output_alignment_bytes=max(outputs),
    )


@lru_cache(maxsize=2**15)
def to_algo(gpu: Gpu, plan: LtPlan, types: Types = INT8) -> Algo | None:
    """Build the algorithm from the plan's attributes alone, as any reader of the cache must."""
    if (fresh := _fresh_algo(gpu, plan.algo_id, types)) is None:
        return None
    algo, blank = Algo.from_buffer_copy(fresh), _fresh_plan(gpu, plan.algo_id, types)
    for field, (attribute, c_type) in _ATTRIBUTES.items():
        if (value := getattr(plan, field)) != getattr(blank, field):
            arguments = byref(algo), attribute, byref(c_type(value)), sizeof(c_type)
            if not cublaslt.attempt("cublasLtMatmulAlgoConfigSetAttribute", *arguments, about=plan):
                return None
    return algo


@lru_cache(maxsize=2**10)
def to_raw(gpu: Gpu, plan: LtPlan, types: Types = INT8) -> RawAlgorithm | None:
    algo = to_algo(gpu, plan, types)
    cudart = cublaslt.library().cublasLtGetCudartVersion()
    return None if algo is None else RawAlgorithm(cudart, tuple(algo.data))


@cache
def _fresh_plan(gpu: Gpu, algo_id: int, types: Types) -> LtPlan | None:
    fresh = _fresh_algo(gpu, algo_id, types)
    return None if fresh is None else to_plan(fresh)


def to_plan(algo: Algo) -> LtPlan:
    values = {}
    for field, (attribute, c_type) in _ATTRIBUTES.items():
        value = c_type()
        arguments = byref(algo), attribute, byref(value), sizeof(value), ctypes.c_size_t()
        cublaslt.call("cublasLtMatmulAlgoConfigGetAttribute", *arguments, about=attribute.name)
        values[field] = value.value
    return LtPlan(**values)
