"""What the log says of a model that real vLLM's loader has read."""

import pytest

pytest.importorskip("vllm")
import lttune
from lttune.cache.entry import Origin, Source
from lttune.core.plan import KernelPlan
from lttune.errors import CacheWarning
from tests.cache.samples import entry, write_cache
from tests.dry_gpu import A100, H100
from tests.vllm.checkpoints import float_model, save

QKV, OUT, GATE_UP, DOWN = LAYERS = (256, 768), (256, 256), (256, 1024), (512, 256)
INT8 = "gemm_dequant", "int8", "bfloat16", "constant_weights"
FP8 = "gemm", "float8_e4m3fn", "bfloat16", "row_scales"


@pytest.fixture
def load(worker, tmp_path):
    def load_model(form, family="llama", **given):
        options = {"rotate": False} if form == "int8" else {}
        floats = float_model(family, intermediate_size=512)
        return worker.load(save(floats, tmp_path / "model", form, **options), **given)

    return load_model


def cache_of(tmp_path, layers, kind=INT8, gpu=H100, m=16):
    plan, origin = KernelPlan.of("plain", tile_m=64, tile_n=64), Origin(Source.MEASURED, gpu.name)
    rows = [entry(m, k, n, kind=kind, plan=plan, origin=origin) for k, n in layers]
    return str(write_cache(tmp_path / "cache.csv", rows))


@pytest.mark.parametrize(
    ("layers", "kind", "level", "tuned"),
    [
        (LAYERS, INT8, "INFO", 8),
        ([QKV, DOWN, (64, 64)], INT8, "WARNING", 4),
        (LAYERS, ("gemm", "int8", "int32", ""), "WARNING", 0),
    ],
)
def test_one_line_counts_the_tuned_layers(load, said, tmp_path, layers, kind, level, tuned):
    cache = cache_of(tmp_path, layers, kind)
    load("int8", LTTUNE_CACHE=cache)
    ((found, line),) = said()
    assert found == level
    assert line.startswith(
        f"8 W8A8 linear layers run on lttune, of 8 in the model; {tuned} have tuned rows in {cache}"
    )


def test_another_gpus_rows_do_not_count(load, said, tmp_path):
    with pytest.warns(CacheWarning, match="A100"):
        load("int8", LTTUNE_CACHE=cache_of(tmp_path, LAYERS, gpu=A100))
    assert "; 0 have tuned rows" in said()[-1][1]


def test_experts_are_counted_apart(load, said):
    load("float", "qwen3_moe", flag="lttune")
    ((level, line),) = said()
    assert level == "INFO"
    assert line.startswith("4 W8A8 linear layers run on lttune, of 6 in the model, and 2 of its 2 ")


@pytest.mark.parametrize("variant", ["row_scales", "constant_weights_row_scales"])
def test_fp8_layers_count_only_where_tuned(load, said, tmp_path, variant):
    load("compressed row", LTTUNE_CACHE=cache_of(tmp_path, [OUT], (*FP8[:-1], variant)))
    ((level, line),) = said()
    assert level == "WARNING"
    assert line.startswith("2 W8A8 linear layers run on lttune, of 8 in the model; 2 have tuned")


def test_a_far_row_for_constant_weights_hides_no_plain_fp8_row(load, said, tmp_path):
    plain = lttune.load(cache_of(tmp_path, [OUT], FP8))
    early = (*FP8[:-1], "constant_weights_row_scales")
    far = lttune.load(cache_of(tmp_path, [OUT], early, m=2048))
    load("compressed row", LTTUNE_CACHE=str(write_cache(tmp_path / "both.csv", [*plain, *far])))
    assert "; 2 have tuned rows" in said()[-1][1]


@pytest.mark.parametrize(
    ("form", "given", "cause"),
    [
        ("float", {}, "(bfloat16)"),
        ("float", {"flag": "lttune", "LTTUNE_SKIP": "*"}, "see LTTUNE_SKIP"),
        ("compressed row", {}, "lttune tune --dtype fp8"),
        ("compressed row", {"capability": (8, 9)}, "only on sm_90"),
        ("compressed row", {"VLLM_BATCH_INVARIANT": "1"}, "VLLM_BATCH_INVARIANT is set"),
        ("int8", {"capability": (7, 5)}, "needs sm_80"),
    ],
)
def test_a_model_that_runs_without_it_is_an_error(load, said, form, given, cause):
    load(form, VLLM_PLUGINS="lttune", **given)
    level, last = said()[-1]
    assert level == "ERROR"
    assert "lttune is OFF" in last
    assert cause in str(said())


@pytest.mark.parametrize("given", [{}, {"runner": "draft", "VLLM_PLUGINS": "lttune"}])
def test_nothing_is_said_unasked_or_of_a_float_draft_model(load, said, given):
    load("float", **given)
    assert said() == []
