import pytest

from lttune.core.problem import Shape
from lttune.errors import ArgumentError
from lttune.workloads.request import Request


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        (Request(), [(m, 4096, 4096) for m in (1, 16, 64, 256, 1024)]),
        (Request(ms=[7]), [(7, 4096, 4096)]),
        (Request([7], ks=[1, 2], ns=[3, 4]), [(7, 1, 3), (7, 1, 4), (7, 2, 3), (7, 2, 4)]),
    ],
)
def test_shapes(asked, expected):
    assert asked.shapes() == [Shape(*sizes) for sizes in expected]


def test_named_layers_get_paddles_values_of_m():
    assert len(Request(ks=[8], ns=[8]).shapes()) == 37
    assert len(Request(model="llama-3.1-8b").shapes()) == 148


def test_a_callers_default_gives_the_layers():
    assert Request().shapes([Shape(1, 2, 3)]) == [Shape(1, 2, 3)]
    assert Request(ms=[9]).shapes([Shape(1, 2, 3)]) == [Shape(9, 2, 3)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ks": [8]}, "go together"),
        ({"ks": [8], "ns": [8], "model": "qwen2-7b"}, "only one of"),
        ({"tp": 2}, "need --model"),
        ({"separate": True}, "need --model"),
        ({"lm_head": True}, "need --model"),
    ],
)
def test_contradictions_are_refused(fields, message):
    with pytest.raises(ArgumentError, match=message):
        Request(**fields)


def test_a_models_experts_are_grouped_problems_too():
    shapes = Request([3], model="qwen3-30b-a3b", tp=2).shapes()
    grouped = [Shape(24, k, n, "int8", "", "experts128") for k, n in ((2048, 768), (384, 2048))]
    assert [shape for shape in shapes if shape.variant] == grouped
    assert Shape(3, 2048, 768) in shapes
    assert not any(s.variant for s in Request([3], model="qwen3-30b-a3b", dtype="fp8").shapes())


def test_shared_experts_are_dense():
    shapes = Request([1], model="deepseek-v3").shapes()
    assert [(s.m, s.k, s.n) for s in shapes if s.variant] == [(8, 7168, 4096), (8, 2048, 7168)]


def test_a_config_that_does_not_count_its_experts_gets_a_warning(tmp_path):
    fields = '"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2'
    (path := tmp_path / "config.json").write_text(
        f'{{"model_type": "mixtral", "num_key_value_heads": 2, {fields}}}'
    )
    with pytest.warns(match="only as dense layers"):
        assert len(Request([1], model=str(path)).shapes()) == 3
