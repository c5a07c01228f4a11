"""Which calls are swapped. The descriptors are the real cuBLASLt's."""

import pytest

from tests.cuda.headers import constants
from tests.preload.program import BF16, FP8, FP16, FP32, INT8, STREAM, A, B, D

# Attributes as (id, bytes, value).
BIAS = [(7, 4, 4), (8, 8, 0x5000)]
SCALES = [(17, 8, 0x6000), (18, 8, 0x7000)]
ROW_SCALES = [*SCALES, (31, 4, 3), (32, 4, 3)]
IN_BF16, IN_FP8 = {"dtype": BF16, "out": BF16}, {"dtype": FP8, "out": BF16}
FP8_TO_FP32 = {"dtype": FP8, "out": FP32}
EX = IN_BF16 | {"gemm_ex": 99}

# A call, and the tile of the row that it gets. Those named after PyTorch are as it makes them.
SWAPPED = {
    "torch._int_mm": ({}, 1),
    "a smaller M": ({"m": 12}, 1),
    "bf16": (IN_BF16, 2),
    "torch.addmm": (IN_BF16 | {"operation": BIAS}, 3),
    "a bias of a stated dtype": (IN_BF16 | {"operation": [*BIAS, (26, 4, BF16)]}, 3),
    "a bias that no epilogue uses": (IN_BF16 | {"operation": [(8, 8, 0x5002)]}, 2),
    "fp16 to float32": ({"dtype": FP16, "out": FP32}, 4),
    "torch._scaled_mm": (IN_FP8 | {"operation": [*SCALES, (25, 1, 0)]}, 5),
    "layouts of an older header": ({"has_old_layouts": True}, 1),
    "a stride of one batch": ({"a_layout": [(6, 8, 4096)]}, 1),
    "all SMs": ({"operation": [(15, 4, 132)]}, 1),
    "torch.mm": (EX, 2),
    "float32 reductions only": (EX | {"gpu": {"math_mode": 16}}, 2),
    "cublasGemmEx in int8": ({"gemm_ex": -1}, 1),
}
# A call, and words of the reason why it is left alone.
PASSED = {
    "float32": ({"dtype": FP32, "out": FP32}, "dtypes"),
    "int8 out": ({"out": INT8}, "dtypes"),
    "mixed inputs": (IN_FP8 | {"b_layout": [(0, 4, 29)]}, "dtypes"),
    "NN": ({"transpose": 0}, "not TN"),
    "TT": ({"operation": [(4, 4, 1)]}, "not TN"),
    "padded": ({"padding": 16}, "padded"),
    "padded out": ({"c_layout": [(4, 8, 2048)], "d_layout": [(4, 8, 2048)]}, "padded"),
    "batched": ({"b_layout": [(5, 4, 8)]}, "batched"),
    "row order": ({"a_layout": [(1, 4, 1)]}, "column order"),
    "another K": ({"b_layout": [(2, 8, 256)]}, "do not fit"),
    "empty": ({"m": 0}, "empty"),
    "another C": (IN_FP8 | {"c_layout": [(0, 4, FP16)]}, "C and D"),
    "alpha": ({"alpha": 2}, "alpha is not 1"),
    "beta": (IN_BF16 | {"beta": 0.5}, "beta not 0"),
    "alpha on the GPU": ({"operation": [(2, 4, 1)]}, "on the GPU"),
    "pedantic": ({"operation": [(0, 4, 73)]}, "compute type"),
    "float scale type": ({"operation": [(1, 4, FP32)]}, "compute type"),
    "fast accumulation": (IN_FP8 | {"operation": [(25, 1, 1)]}, "fast accumulation"),
    "some SMs": ({"operation": [(15, 4, 100)]}, "SMs"),
    "relu": (IN_BF16 | {"operation": [(7, 4, 2)]}, "epilogue"),
    "int8 with a bias": ({"operation": BIAS}, "epilogue"),
    "a scale for D": (IN_FP8 | {"operation": [(20, 8, 0x8000)]}, "an attribute"),
    "amax": (IN_FP8 | {"operation": [(21, 8, 0x8000)]}, "an attribute"),
    "a float32 bias": (IN_BF16 | {"operation": [*BIAS, (26, 4, FP32)]}, "bias is not of"),
    "scaled bf16": (IN_BF16 | {"operation": SCALES}, "kind of scales"),
    "an odd bias": (IN_BF16 | {"operation": [*BIAS, (8, 8, 0x5002)]}, "16 bytes"),
    "an odd scale": (IN_FP8 | {"operation": [*SCALES, (18, 8, 0x7004)]}, "16 bytes"),
    "an odd A": ({"a": A + 16}, "not aligned"),
    "an odd B": ({"b": B + 16}, "not aligned"),
    "an odd D": ({"d": D + 16}, "not aligned"),
    "an untuned layer": ({"k": 256}, "no gemm row"),
    "an untuned form": (IN_FP8 | {"operation": BIAS}, "another output dtype or variant"),
    "a far larger M": ({"m": 4096}, "M=16"),
    "our own kernel": ({"k": 96}, "only from Python"),
    "another version": ({"k": 128}, "with cuBLASLt 11.0.0"),
    "another GPU": ({"gpu": {"context": 3}}, "this is NVIDIA A100"),
    "Paddle's row": ({"k": 160}, "which GPU"),
    "no context": ({"gpu": {"context": 0}}, "no CUDA context"),
    "a far smaller M": ({"m": 7}, "no row near"),
    "refused": ({"m": 10}, "refuses"),
    "failed": ({"m": 9}, "returned an error"),
    "failed before": ({"m": 9}, "returned an error"),
    "cublasGemmEx, NN": (EX | {"transpose": 0, "padding": 512}, "not TN"),
    "cublasGemmEx, NN with a large K": (
        EX | {"transpose": 0, "k": 4096, "padding": -3072},
        "not TN",
    ),
    "cublasGemmEx, padded": (EX | {"padding": 16}, "padded"),
    "cublasGemmEx, beta": (EX | {"beta": 1}, "beta not 0"),
    "cublasGemmEx, an algorithm": (EX | {"gemm_ex": 3}, "a certain algorithm"),
    "cublasGemmEx, pedantic": (EX | {"gpu": {"math_mode": 18}}, "pedantic"),
    "cublasGemmEx, alpha on the GPU": (EX | {"gpu": {"pointer_mode": 1}}, "on the GPU"),
}
# Older releases refuse to set what they do not know.
if "CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F" in constants():
    SWAPPED |= {
        "a stated kind of scales": (
            IN_FP8 | {"operation": [*SCALES, (25, 1, 0), (31, 4, 0), (32, 4, 0)]},
            5,
        ),
        "torch._scaled_mm by rows": (IN_FP8 | {"operation": [*ROW_SCALES, (25, 1, 0)]}, 6),
        "rows and a bias": (FP8_TO_FP32 | {"operation": [*ROW_SCALES, *BIAS, (26, 4, FP32)]}, 7),
    }
    PASSED |= {
        "an implied bf16 bias": (
            FP8_TO_FP32 | {"operation": [*ROW_SCALES, *BIAS]},
            "bias is not of",
        ),
        "rows of A alone": (IN_FP8 | {"operation": ROW_SCALES[:3]}, "kind of scales"),
        "block scales": (
            IN_FP8 | {"operation": [*SCALES, (31, 4, 4), (32, 4, 4)]},
            "kind of scales",
        ),
    }
if grouped := constants().get("CUBLASLT_BATCH_MODE_GROUPED"):
    PASSED["grouped"] = {"a_layout": [(8, 4, grouped)]}, "column order"
if flags := constants().get("CUBLASLT_MATMUL_DESC_BATCH_INVARIANCE_FLAGS"):
    PASSED["batch invariance"] = IN_BF16 | {"operation": [(flags, 4, 8)]}, "an attribute"


@pytest.fixture(scope="module")
def outcomes(make_calls):
    cases = SWAPPED | PASSED
    lent = {"workspace": 0x9000, "workspace_bytes": 4096}
    return dict(zip(cases, make_calls(*(lent | call for call, _ in cases.values())), strict=True))


def assert_launched_once(outcome, call):
    assert (outcome.statuses, outcome.launches, outcome.launch_stream) == ([0], 1, STREAM)
    assert (outcome.a, outcome.b, outcome.d) == (
        call.get("a", A),
        call.get("b", B),
        call.get("d", D),
    )


@pytest.mark.parametrize("name", SWAPPED)
def test_a_tuned_call_gets_its_own_row(outcomes, name):
    (call, tile), outcome = SWAPPED[name], outcomes[name]
    assert (outcome.counts, outcome.tile) == ({"swapped": 1}, tile)
    assert_launched_once(outcome, call)


@pytest.mark.parametrize("name", PASSED)
def test_any_other_call_passes_untouched(outcomes, name):
    (call, words), outcome = PASSED[name], outcomes[name]
    ((reason, count),) = outcome.counts.items()
    assert words in reason
    assert (count, outcome.tile) == (1, 0)
    assert_launched_once(outcome, call)
    if "gemm_ex" not in call:
        assert (outcome.workspace, outcome.workspace_bytes) == (0x9000, 4096)


@pytest.mark.parametrize(
    ("flags", "is_on"), [("8", True), ("0x4", True), ("auto", True), ("0", False), ("", False)]
)
def test_batch_invariance_leaves_floats_alone(make_calls, monkeypatch, flags, is_on):
    monkeypatch.setenv("CUBLAS_BATCH_INVARIANCE_FLAGS", flags)
    calls = {}, {"gemm_ex": -1}, IN_BF16, EX, IN_FP8 | {"operation": SCALES}
    outcomes = make_calls(*calls)
    assert [outcome.tile for outcome in outcomes] == [1, 1, *([0, 0, 0] if is_on else [2, 2, 5])]
    for call, outcome in zip(calls, outcomes, strict=True):
        assert_launched_once(outcome, call)
        assert ("CUBLAS_BATCH_INVARIANCE_FLAGS" in str(outcome.counts)) == (not outcome.tile)


def test_the_real_library_has_the_last_word(make_calls, callers):
    """It misses the handle (status 1) or, in old releases, the matrices (status 7)."""
    nothing = {"handle": 0, "a": 0, "b": 0, "d": 0}
    outcomes = make_calls(nothing, nothing | {"padding": 16}, nothing | EX, caller=callers.real)
    assert all(outcome.statuses in ([1], [7]) for outcome in outcomes)
    reasons = [reason for outcome in outcomes for reason in outcome.counts]
    assert "driver" in reasons[0] or "context" in reasons[0]
    assert reasons[1:] == ["a leading dimension is padded", "its arguments cannot be read"]
