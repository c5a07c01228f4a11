"""Real servers and a real client, on small random models whose norms have outlier channels."""

import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from importlib.util import find_spec

import pytest

import lttune
from benchmarks.runtimes.vllm_settings import LOOPBACK

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
HOST, VOCABULARY, START_LIMIT_S = LOOPBACK["VLLM_HOST_IP"], 512, 400
FLAG = "--quantization lttune"
NGRAMS = '{"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":2}'
LORA = "--enable-lora --lora-modules adapter=../adapter"
# Each server's checkpoint and flags.
SERVERS = {
    "dense bf16": ("llama", "float", LORA),
    "dense fp8": ("llama", "compressed row", ""),
    "dense lttune": ("llama", "float", FLAG),
    "dense lttune from fp8": ("llama", "compressed row", f"{FLAG} --enforce-eager"),
    "dense lttune from save": ("llama", "int8", f"--speculative-config {NGRAMS}"),
    "dense lttune with LoRA": ("llama", "float", f"{FLAG} {LORA}"),
    "experts bf16": ("qwen3_moe", "float", "--enforce-eager"),
    "experts fp8": ("qwen3_moe", "compressed row", "--enforce-eager"),
    "experts lttune": ("qwen3_moe", "float", FLAG),
}


def save(folder, family, form):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    from tests.vllm import checkpoints

    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 4}
    sizes |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "initializer_range": 0.02}
    checkpoints.save(checkpoints.float_model(family, **sizes), folder / "model", form)
    words = models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder / "model")
    return folder


def save_adapter(torch, folder):
    from safetensors.torch import save_file

    folder.mkdir()
    layers = {"self_attn.v_proj": (1024, 256), "mlp.up_proj": (1024, 2048)}
    tensors = {
        f"base_model.model.model.layers.0.{name}.lora_{part}.weight": 0.1 * torch.randn(shape)
        for name, (k, n) in layers.items()
        for part, shape in {"A": (8, k), "B": (n, 8)}.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def ask(port, path, body=None):
    connection = HTTPConnection(HOST, port, timeout=60)
    method, headers = "POST" if body else "GET", {"Content-Type": "application/json"}
    connection.request(method, path, body and json.dumps(body), headers)
    with connection.getresponse() as response:
        text = response.read()
    assert response.status == 200, text
    return json.loads(text)


def is_up(port):
    with suppress(OSError):
        return bool(ask(port, "/v1/models"))
    return False


class Server:
    def __init__(self, folder, process, port):
        self.folder, self._process, self._port = folder, process, port

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def wait(self):
        deadline = time.monotonic() + START_LIMIT_S
        while not is_up(self._port):
            assert self._process.poll() is None, f"the server ended: {self.log[-8000:]}"
            assert time.monotonic() < deadline, f"the server did not start: {self.log[-8000:]}"
            time.sleep(0.5)
        return self

    def served(self, prompt, more=24, model="model"):
        """The prompt and what follows it, and the log-probability of each token but the first."""
        request = {"model": model, "prompt": prompt, "max_tokens": more, "temperature": 0}
        request |= {"logprobs": 0, "prompt_logprobs": 0, "ignore_eos": True}
        (answer,) = ask(self._port, "/v1/completions", request | {"return_token_ids": True})[
            "choices"
        ]
        pairs = zip(prompt[1:], answer["prompt_logprobs"][1:], strict=True)
        of_prompt = [found[str(token)]["logprob"] for token, found in pairs]
        return prompt + answer["token_ids"], of_prompt + answer["logprobs"]["token_logprobs"]


@contextmanager
def serving(folder, flags, tuning_s=0):
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    # A small share of the GPU and a few CUDA graphs, so that it starts soon, beside other tests.
    command = (
        f"-m vllm.entrypoints.cli.main serve model --host {HOST} --port {port} --max-num-seqs 8"
        f" --gpu-memory-utilization 0.02 --kv-cache-memory-bytes 64M {flags}"
    )
    variables = {"XDG_CACHE_HOME": str(folder), "VLLM_CACHE_ROOT": str(folder / "compiled")}
    with (folder / "server.log").open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *command.split()],
            cwd=folder,
            env=os.environ | LOOPBACK | variables | {"LTTUNE_TUNE_SECONDS": str(tuning_s)},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Server(folder, process, port)
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def distance(server, reference, model="model"):
    """Of its log-probabilities. The prompts meet a padded CUDA graph, a full one, and none."""
    errors = []
    for length in 3, 16, 200, 400:
        tokens, found = server.wait().served([7 * i * i % 509 for i in range(length)], model=model)
        expected = reference.wait().served(tokens, 1, model)[1]
        errors += [abs(p - q) for p, q in zip(found, expected, strict=False)]
    print(f"{server.folder.name} from {reference.folder.name}: {statistics.fmean(errors):.4f}")
    return statistics.fmean(errors)


class TestServers:
    @pytest.fixture(scope="class")
    def servers(self, torch, tmp_path_factory):
        """They start together."""
        save_adapter(torch, (root := tmp_path_factory.mktemp("servers")) / "adapter")
        with ExitStack() as running:
            yield {
                name: running.enter_context(serving(save(root / name, family, form), flags))
                for name, (family, form, flags) in SERVERS.items()
            }

    @pytest.mark.parametrize("name", [name for name in SERVERS if "lttune" in name])
    def test_it_is_closer_to_bf16_than_fp8_is(self, servers, name):
        bf16, fp8 = (servers[f"{name.split()[0]} {form}"] for form in ("bf16", "fp8"))
        share = 1 if "fp8" in name else 0.7
        assert distance(servers[name], bf16) < share * distance(fp8, bf16)
        assert servers[name].log.count("W8A8 linear layers run on lttune") == 1

    def test_an_adapter_moves_it_as_it_moves_bf16(self, servers):
        ours, bf16 = servers["dense lttune with LoRA"].wait(), servers["dense bf16"]
        plain, adapted = (ours.served([*range(99)], 1, name)[1] for name in ("model", "adapter"))
        moved = statistics.fmean(abs(p - q) for p, q in zip(plain, adapted, strict=True))
        assert distance(ours, bf16, "adapter") < 0.2 * moved

    def test_the_compiled_model_has_norms_and_gates_in_our_calls(self, servers):
        sources = (servers["dense lttune"].wait().folder / "compiled").rglob("*.py")
        lines = [line for path in sources for line in path.read_text().splitlines()]
        assert any("int8_linear_and_more" in line and "'silu'" in line for line in lines)


def test_a_first_start_tunes_and_the_next_one_gives_the_same_answers(torch, tmp_path):
    folder, answers = save(tmp_path, "qwen3_moe", "float"), []
    for is_first in True, False:
        with serving(folder, FLAG, tuning_s=20) as server:
            answers.append(server.wait().served([*range(40)]))
        assert ("lttune tuned" in server.log) == is_first, server.log
        assert f"6 have tuned rows in {folder}/lttune/vllm.csv" in server.log
    operations = {row.problem.op for row in lttune.load(folder / "lttune/vllm.csv")}
    assert operations == {"gemm_dequant", "gather_gemm_scatter"}
    assert answers[0] == answers[1]
