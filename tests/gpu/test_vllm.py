"""The README's first recipe, with a real server and a real client."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from importlib.util import find_spec

import pytest

from benchmarks.runtimes.vllm_settings import LOOPBACK

pytestmark = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
HOST, VOCABULARY, START_LIMIT_S = LOOPBACK["VLLM_HOST_IP"], 512, 300


def saved_model(torch, folder):
    """Returns the float model. Its weights are large enough for every layer to move the logits."""
    from tokenizers import Tokenizer, models
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    import lttune.torch

    config = LlamaConfig(
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        vocab_size=VOCABULARY,
        max_position_embeddings=512,
        initializer_range=0.04,
    )
    torch.manual_seed(0)
    floats, model = LlamaForCausalLM(config), LlamaForCausalLM(config).bfloat16()
    floats.load_state_dict(model.state_dict())
    lttune.torch.save(lttune.torch.convert(model, rotate=False), folder)
    words = models.WordLevel({f"w{token}": token for token in range(VOCABULARY)}, "w0")
    PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return floats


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


@contextmanager
def serving(folder, log):
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    # A small share of the GPU and a few CUDA graphs, so that it starts soon, beside other tests.
    command = (
        f"-m vllm.entrypoints.cli.main serve model --host {HOST} --port {port} --max-num-seqs 8"
        " --gpu-memory-utilization 0.05 --kv-cache-memory-bytes 64M"
    )
    variables = {"LTTUNE_CACHE": "cache.csv", "VLLM_CACHE_ROOT": str(folder / "compiled")}
    with log.open("w") as output:
        server = subprocess.Popen(
            [sys.executable, *command.split()],
            cwd=folder,
            env=os.environ | LOOPBACK | variables,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        deadline = time.monotonic() + START_LIMIT_S
        while not is_up(port):
            assert server.poll() is None, "the server ended"
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(0.5)
        yield port
    finally:
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            server.wait(10)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print(log.read_text())


def served(port, prompt):
    """The prompt and what follows it, and the log-probability of each token but the first."""
    request = {"model": "model", "prompt": prompt, "max_tokens": 24, "temperature": 0}
    request |= {"ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0, "return_token_ids": True}
    (answer,) = ask(port, "/v1/completions", request)["choices"]
    pairs = zip(prompt[1:], answer["prompt_logprobs"][1:], strict=True)
    of_prompt = [found[str(token)]["logprob"] for token, found in pairs]
    return prompt + answer["token_ids"], of_prompt + answer["logprobs"]["token_logprobs"]


def test_the_readmes_recipe_serves_the_models_log_probabilities(torch, tmp_path):
    floats, log = saved_model(torch, tmp_path / "model"), tmp_path / "server.log"
    tune = "-m lttune tune --model model --op gemm_dequant --constant-weights -o cache.csv"
    subprocess.run([sys.executable, *tune.split(), "--m=1,16,256"], cwd=tmp_path, check=True)

    # These meet a CUDA graph that is padded, one that is not, and no graph.
    prompts = [torch.randint(VOCABULARY, (length,)).tolist() for length in (3, 16, 200)]
    with serving(tmp_path, log) as port:
        answers = [served(port, prompt) for prompt in prompts]
    line = "8 W8A8 linear layers run on lttune, of 8 in the model; 8 have tuned rows in cache.csv"
    assert log.read_text().count(line) == 1
    assert "lttune is OFF" not in log.read_text()

    for tokens, found in answers:
        tokens = torch.tensor(tokens)
        with torch.no_grad():
            every = floats(tokens[None, :-1]).logits[0].log_softmax(-1)
        error = (torch.tensor(found) - every.gather(1, tokens[1:, None])[:, 0]).abs().mean()
        print(f"{len(tokens)} tokens: mean error {error:.3f}, in a spread of {every.std():.3f}")
        assert error < 0.1 * every.std()
