"""Our pass among vLLM's own, on blocks of its models. The graph that they leave is run as it is."""

import re

import pytest

pytest.importorskip("vllm")
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.decomposition import select_decomp_table
from vllm import ir
from vllm.compilation.caching import aot_compile_hash_factors

from tests.torch.graph.compiling import calls_in
from tests.vllm.checkpoints import float_model, save
from tests.vllm.layers import error, product
from tests.vllm.worker import compilation


def compiled(worker, function, *given):
    """Its result, and the norm's and the gate's part in each of our calls."""
    calls = []

    def run_pass(module, _):
        torch._inductor.fx_passes.post_grad.remove_noop_ops(module.graph)
        worker.config.compilation_config.inductor_compile_config["post_grad_custom_post_pass"](
            module.graph
        )
        module.graph.lint()
        module.recompile()
        calls.extend(calls_in(module.graph))
        return module

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=run_pass, decompositions=select_decomp_table())
    for tensor in given:
        torch._dynamo.mark_dynamic(tensor, 0)
    with torch.inference_mode(), ir.enable_torch_wrap(True):
        return torch.compile(function, backend=backend, fullgraph=True)(*given), calls


def norm(layer, x, residual):
    """As vLLM's pass before ours leaves it: with no leave to overwrite its inputs."""
    if "Gemma" in type(layer).__name__:
        return layer(x, residual)
    return ir.ops.fused_add_rms_norm(x, residual, layer.weight, layer.variance_epsilon)


@pytest.mark.parametrize(
    ("family", "form", "dtype", "gate"),
    [
        ("qwen2", "float", "float16", "silu"),
        ("llama", "int8", "bfloat16", "silu"),
        ("gemma2", "float", "bfloat16", "gelu_tanh"),
    ],
)
def test_norms_residuals_and_gates_go_into_the_layers(worker, tmp_path, family, form, dtype, gate):
    floats = float_model(family).to(getattr(torch, dtype))
    block = worker.load(save(floats, tmp_path, form), "lttune").model.layers[0]

    def piece(x):
        y = product(block.self_attn.qkv_proj, block.input_layernorm(x))[:, :256]
        y, residual = norm(block.post_attention_layernorm, product(block.self_attn.o_proj, y), x)
        residual = residual[None] + block.mlp(y)[None]
        y = product(block.self_attn.qkv_proj, block.input_layernorm(residual).view(-1, 256))
        return y, residual

    x = torch.randn(9, 256).to(floats.dtype)
    found, calls = compiled(worker, piece, x)
    assert calls == ["norm", "", f"add+norm+{gate}", "", "add+norm"]
    with torch.inference_mode():
        assert 0 < max(map(error, found, piece(x))) < 0.03


def test_a_gate_that_others_read_stays_outside_and_such_a_norm_is_kept(worker, tmp_path):
    block = worker.load(save(float_model(), tmp_path), "lttune").model.layers[0]
    attention, up, silu = block.self_attn, block.mlp.gate_up_proj, torch.nn.functional.silu

    def piece(x):
        routed = block.input_layernorm(x)
        shared, sums = norm(block.input_layernorm, x, 2 * x)
        both, crossed, kept = product(up, routed), product(up, x + 1), product(up, x + 2)
        return (
            routed,
            sums,
            product(attention.o_proj, shared),
            product(attention.qkv_proj, shared),
            silu(both[:, :384]) * both[:, 384:] + both[:, :384],
            silu(crossed[:, 384:]) * crossed[:, :384],
            (active := silu(kept[:, :384])) * kept[:, 384:] + active,
        )

    found, calls = compiled(worker, piece, x := torch.randn(9, 256).bfloat16())
    assert calls == ["norm+kept", "", "", "add+norm+gives", "takes"]
    with torch.inference_mode():
        assert max(map(error, found, piece(x))) < 0.03


def test_a_model_compiled_with_other_layers_is_not_reused(worker, tmp_path):
    folder, digests = save(float_model(), tmp_path), []
    for skip in "", "*.o_proj", "":
        parts = {"compilation_config": compilation(mode=3)}
        worker.load(folder, "lttune", parts=parts, LTTUNE_SKIP=skip)
        digests.append(aot_compile_hash_factors(worker.config))
    assert digests[0] == digests[2] != digests[1]


def test_a_users_own_pass_still_runs(worker, tmp_path):
    from vllm.compilation.passes.inductor_pass import CallableInductorPass

    seen = []
    theirs = {"post_grad_custom_post_pass": CallableInductorPass(seen.append, "theirs")}
    parts = {"compilation_config": compilation(inductor_compile_config=theirs)}
    block = worker.load(save(float_model(), tmp_path), "lttune", parts=parts).model.layers[0]
    assert compiled(worker, block.mlp, torch.randn(9, 256).bfloat16())[1] == ["silu", ""]
    assert len(seen) == 1


def test_inductors_code_spares_the_host_the_dispatcher(worker, tmp_path):
    from torch._inductor.utils import run_and_get_code

    block = worker.load(save(float_model(), tmp_path), "lttune").model.layers[0]
    ours = worker.config.compilation_config.inductor_compile_config["post_grad_custom_post_pass"]

    def piece(x, residual):
        y, residual = norm(block.input_layernorm, x, residual)
        return block.mlp(y), residual

    given = torch.randn(2, 9, 256).bfloat16().unbind()
    expected, _ = compiled(worker, piece, *given)
    run = torch.compile(piece, fullgraph=True, options={"post_grad_custom_post_pass": ours})
    with torch.inference_mode(), ir.enable_torch_wrap(True):
        found, (code,) = run_and_get_code(run, *given)
    assert all(map(torch.equal, found, expected))
    assert re.findall(r"buf\d+ = ([\w.]*lttune[\w.]*)\(", code) == [
        "lttune_int8_linear_and_more",
        "lttune_int8_linear",
    ]
