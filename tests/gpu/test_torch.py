import logging

import pytest

import lttune
from tests.gpu.programs import ROOT, run_python


@pytest.fixture
def twin(torch):
    from tests.plain_int8 import plain_twin

    return plain_twin


@pytest.fixture
def model(torch):
    torch.manual_seed(0)
    nn = torch.nn
    layers = nn.Linear(256, 520), nn.ReLU(), nn.Linear(520, 96, bias=False)
    return lttune.torch.convert(nn.Sequential(*layers)).cuda()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("leading", [(), (1,), (0,), (2, 3, 7), (300,)])
def test_any_leading_dimensions_match_plain_pytorch(torch, model, twin, leading, dtype):
    x = torch.randn(*leading, 512, device="cuda").to(getattr(torch, dtype))
    for view in (x[..., :256], x[..., ::2]):
        assert torch.equal(model(view), twin(model)(view))


@pytest.mark.parametrize("rotate", [0, 64, 1024])
@pytest.mark.parametrize(
    "scheme", ["dynamic", "per_tensor", "asymmetric", "static", "static asymmetric"]
)
@pytest.mark.parametrize(("k", "n"), [(256, 96), (9001, 131)])
def test_a_layer_has_the_same_bits_on_the_cpu(torch, scheme, rotate, k, n):
    torch.manual_seed(0)
    terms = torch.randint(-128, 128, (n, k)).char(), torch.rand(n), torch.randn(n)
    options = {"rotate": rotate, "per_tensor": scheme == "per_tensor"}
    options |= {"asymmetric": "asymmetric" in scheme}
    options |= {"input_scale": 0.02} if "static" in scheme else {}
    options |= {"input_zero_point": 9} if scheme == "static asymmetric" else {}
    on_cpu, on_gpu = (lttune.torch.Int8Linear(*terms, **options).to(to) for to in ("cpu", "cuda"))
    for m in 1, 2, 5, 70:
        x = torch.randn(m, k).bfloat16()
        assert torch.equal(on_gpu(x.cuda()).cpu(), on_cpu(x)), m


def test_gradients_and_autocast(torch, model):
    x = torch.randn(5, 256, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        y = model[0](x)
    (found,) = torch.autograd.grad(y.sum(), x)
    expected = model[0].weight.sum(0).expand_as(x)
    assert y.dtype == torch.bfloat16
    assert (found - expected).norm() < 0.01 * expected.norm()


def test_tracers_see_the_operator(torch, model):
    from torch.fx.experimental.proxy_tensor import make_fx

    example, x = torch.randn(2, 5, 256, device="cuda")
    for traced in make_fx(model)(example), torch.jit.trace(model, example):
        assert torch.equal(traced(x), model(x))


NEW_SIZES_BESIDE_A_CAPTURE = """
import threading, torch, lttune.torch
from tests.plain_int8 import plain_twin

layer = lttune.torch.convert(torch.nn.Linear(512, 4096)).cuda()
x, graph = torch.randn(3000, 512, device="cuda"), torch.cuda.CUDAGraph()
expected = plain_twin(layer)(x)
for m in 1, 5, 40, 300, 3000:
    assert torch.equal(layer(x[:m]), expected[:m])
assert any(thread.name == "lttune-compile" for thread in threading.enumerate())
with torch.cuda.graph(graph):
    y = layer(x[:300])
graph.replay()
assert torch.equal(y, expected[:300])
layer(x[:1100])  # The program ends while this one's kernel compiles.
"""


def test_stand_ins_have_the_same_bits_and_break_no_capture(torch, tmp_path):
    run_python("-c", NEW_SIZES_BESIDE_A_CAPTURE, LTTUNE_KERNEL_DIR=str(tmp_path))


def test_compiles_whole_with_dynamic_shapes(torch, model):
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for number, tokens in enumerate((3, 40, 200)):
        x = torch.randn(2, tokens, 256, device="cuda", dtype=torch.bfloat16)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert torch.equal(compiled(x), model(x))


def test_tune_makes_the_layers_use_the_cache_and_a_miss_logs_once(torch, model, tmp_path, caplog):
    assert "no cache" in model[0].explain(8).reason
    cache = lttune.torch.tune(model, tmp_path / "cache.csv", m=[8])
    assert {(e.m, e.k, e.n) for e in cache} == {(8, 256, 520), (8, 520, 96)}
    choice = model[0].explain(5)
    assert (choice.cached, choice.plan) == (True, cache.lookup(8, 256, 520, op="gemm_dequant").plan)

    caplog.set_level(logging.INFO, "lttune")
    for _ in range(3):
        lttune.torch.warm_up(model[:1], [5, 17])
    assert caplog.messages == [str(model[0].explain(17))]
    assert "tuned only up to M=8" in caplog.text


FIRST_CALLS_IN_A_GRAPH = """
import torch, lttune.torch
from tests.plain_int8 import plain_twin

layer = lttune.torch.convert(torch.nn.Linear(256, 128)).cuda()
x = torch.zeros(37, 256, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = layer(x)
    layer(x)
    sums = lttune.gemm(w := layer.weight.qdata, w)
x.normal_()
graph.replay()
assert torch.equal(y, plain_twin(layer)(x))
assert torch.equal(sums.double(), w.double() @ w.double().T)
"""


def test_a_programs_first_calls_can_be_captured_and_are_recorded(torch, tmp_path):
    run_python("-c", FIRST_CALLS_IN_A_GRAPH, folder=tmp_path, LTTUNE_RECORD="met.csv")
    assert (tmp_path / "met.csv").read_text().splitlines()[1:] == [
        "37,256,128,int8,gemm_dequant,no,2,,",
        "128,256,128,int8,gemm,no,1,,",
    ]


def test_a_llama_has_the_logits_of_plain_pytorch(torch, twin):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 1000}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    llama = lttune.torch.convert(transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16))
    linears = [name for name, m in llama.named_modules() if type(m) is torch.nn.Linear]
    assert linears == ["lm_head"]
    tokens = torch.randint(1000, (2, 19), device="cuda")
    assert torch.equal(llama(tokens).logits, twin(llama)(tokens).logits)


@pytest.mark.parametrize(("library", "most_error"), [("cupy", 0.03), ("pytorch", 0.04)])
def test_the_examples_run(library, most_error, tmp_path, request):
    """PyTorch's example is a gated block of three layers, whose errors add up to about 0.031."""
    request.getfixturevalue(library.removeprefix("py"))
    output = run_python(ROOT / "examples" / f"with_{library}.py", folder=tmp_path).stdout
    assert "tuned at M=16" in output
    assert float(output.split()[-1]) < most_error
