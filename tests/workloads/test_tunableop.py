from dataclasses import replace
from pathlib import Path

import pytest

from lttune.core.problem import Shape
from lttune.core.table import Table
from lttune.errors import CacheWarning
from lttune.workloads.calls import Call
from lttune.workloads.shape_files import read_shapes
from lttune.workloads.tunableop import tunableop_calls

PLAIN = "GemmTunableOp_Half_TN,tn_32_8_64_ld_64_64_32"
HALF = "float16", "float16"
BIASED = "GemmAndBiasTunableOp_Half_TN,tn_48_1_16_ld_16_16_48"


@pytest.mark.parametrize(
    ("row", "changes"),
    [
        (PLAIN, {}),
        (PLAIN.upper() + ",Default,0.01", {}),
        ("GemmTunableOp_Half_TN,tn_32_8_64", {}),
        ("GemmTunableOp_Half_NT,nt_32_8_64_ld_32_8_32", {"layout": "NT"}),
        ("GemmTunableOp_Half_TN,tn_32_8_64_ld_64_192_32", {"is_padded": True}),
        ("GemmAndBiasTunableOp_Half_TN,tn_32_8_64_ld_64_64_32", {"extras": ("bias",)}),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_32_8_64_B_4_ld_64_64_32", {"is_batched": True}),
        (
            "ScaledGemmTunableOp_Float8_e4m3fn_Float8_e5m2_Half_TN,"
            "tn_32_8_64_ld_64_64_32_rw_0_bias_Half",
            {"dtype": "float8_e4m3fn x float8_e5m2", "extras": ("aScale", "bScale", "bias")},
        ),
    ],
)
def test_a_row_becomes_a_call_with_m_and_n_swapped(row, changes):
    expected = replace(Call(8, 64, 32, "float16", "float16"), **changes)
    assert tunableop_calls(Table([row], ",", []), Path("untuned.csv")) == [expected]


def test_calls_become_shapes_with_their_bias(tmp_path):
    path = tmp_path / "untuned.csv"
    path.write_text("\n".join(["Validator,PT_VERSION,2.8.0", PLAIN, BIASED, BIASED]))
    assert read_shapes(path) == [Shape(8, 64, 32, *HALF), Shape(1, 16, 48, *HALF, "bias")]
    assert read_shapes(path, [2]) == [Shape(2, 64, 32, *HALF), Shape(2, 16, 48, *HALF, "bias")]


@pytest.mark.parametrize("above", ["", "Validator,PT_VERSION,2.8.0\n"])
@pytest.mark.parametrize(
    "row",
    [PLAIN[:18], PLAIN[:30], PLAIN[10:], PLAIN[22:], PLAIN.replace(",", " "), "???" + PLAIN[21:]],
)
def test_a_damaged_first_row_is_no_title(tmp_path, above, row):
    path = tmp_path / "untuned.csv"
    path.write_text(f"{above}{row}\n{BIASED}\n")
    with pytest.warns(CacheWarning, match="left out 1 of 2 rows") as warned:
        assert read_shapes(path) == [Shape(1, 16, 48, *HALF, "bias")]
    assert f"line {2 if above else 1}: {row!r} is not a TunableOp row" in str(warned[0].message)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("title", ["tunableop_untuned0.csv", "GEMMs from TunableOp", f"# {PLAIN}"])
def test_a_title_is_still_skipped(tmp_path, title, delimiter):
    path = tmp_path / "untuned.csv"
    path.write_text(f"{title}\n\n{BIASED.replace(',', delimiter)}\n")
    assert read_shapes(path) == [Shape(1, 16, 48, *HALF, "bias")]
