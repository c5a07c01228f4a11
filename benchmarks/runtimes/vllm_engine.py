"""Real vLLM on Llama-3.1-8B's shape: with the plug-in, and stock in int8, fp8 and bf16.

python -m benchmarks.runtimes.vllm_engine [--dtype fp8]

The engines share the card, each in processes of its own, and are timed in turn. `twin` is a second
stock engine on the plug-in's model, which shows the noise. All are compiled, run CUDA graphs up to
128 tokens, and use vLLM's default attention. lttune must be installed, for its entry point.

Decode steps are timed inside the worker, once every prompt is done, so no prefill is in them. A
prefill is timed from the request to its first token.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import remote
from benchmarks.runtimes.vllm_settings import LOOPBACK
from lttune.core.resources import data_folder


class Case(NamedTuple):
    requests: int
    context: int
    is_prefill: bool = False

    def __str__(self):
        return f"prefill {self.context}" if self.is_prefill else f"{self.requests} x {self.context}"

    @property
    def tokens(self):
        """Of one step."""
        return self.context if self.is_prefill else self.requests


MODEL = "llama-3.1-8b"
CASES = Case(1, 1024), Case(16, 512), Case(64, 128), Case(128, 64), Case(1, 2048, is_prefill=True)
# Decode steps. The spare ones cover those that the first request makes before the last has begun.
SKIPPED, TIMED, PROFILED, SPARE = 4, 24, 8, 12
PREFILLS_A_ROUND = 5


def w8a8(dtype):
    kind = "int" if dtype == "int8" else "float"
    bits = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": bits | {"strategy": "channel", "dynamic": False},
        "input_activations": bits | {"strategy": "token", "dynamic": True},
    }
    described = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized"}
    return described | {"ignore": ["lm_head"], "config_groups": {"group_0": group}}


def llama_config(preset):
    sizes = json.loads((data_folder("shapes") / f"{preset}.json").read_bytes())
    usual = {"num_hidden_layers": 32, "vocab_size": 128256, "max_position_embeddings": 8192}
    return sizes | usual | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}


class Engine:
    def __init__(self):
        import vllm

        self._new_llm, self._sampling = vllm.LLM, vllm.SamplingParams

    def load(self, folder):
        """Returns the seconds that it took."""
        started = time.perf_counter()
        self._llm = self._new_llm(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            # Five engines fit in 80 GB: 49 GiB of weights, 10 of KV cache, and about 2 more each.
            gpu_memory_utilization=0.1,  # Only what must be free as it starts.
            kv_cache_memory_bytes=2000 << 20,  # 16,000 tokens, and 128 x 64 grows to 14,336.
            max_num_batched_tokens=4096,
            max_model_len=4096,
            max_num_seqs=max(case.requests for case in CASES),
            enable_prefix_caching=False,
            compilation_config={
                "cudagraph_capture_sizes": [case.tokens for case in CASES if not case.is_prefill]
            },
            worker_extension_cls="benchmarks.runtimes.vllm_worker.Worker",
        )
        seconds = time.perf_counter() - started
        self._in_worker("fill_weights")
        return seconds

    def _in_worker(self, method, *arguments):
        return self._llm.collective_rpc(method, args=arguments)[0]

    def _generate(self, requests, length, tokens, **options):
        """Returns the outputs, and the milliseconds that they took."""
        rng = random.Random(length)
        prompts = [
            {"prompt_token_ids": rng.choices(range(1000, 9000), k=length)} for _ in range(requests)
        ]
        sampling = self._sampling(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
        )
        started = time.perf_counter()
        outputs = self._llm.generate(prompts, sampling, use_tqdm=False)
        return outputs, 1e3 * (time.perf_counter() - started)

    def log_probabilities(self):
        """Of each token of prompts that meet the decode kernel, graphs and neither."""
        outputs = [self._generate(1, n, 1, prompt_logprobs=0)[0][0] for n in (2, 7, 16, 60, 300)]
        pairs = (zip(o.prompt_token_ids[1:], o.prompt_logprobs[1:], strict=True) for o in outputs)
        return [found[token].logprob for each in pairs for token, found in each]

    def _decode_ms(self, case, steps, on_gpu):
        for _ in range(5):  # A pause between two requests can use up the spare steps.
            self._in_worker("open_window", case.requests, SKIPPED, steps, on_gpu)
            self._generate(case.requests, case.context, SKIPPED + steps + SPARE)
            if step_ms := self._in_worker("close_window"):
                return step_ms
        raise SystemExit(f"{case}: the requests never decoded together for {steps} steps")

    def wall_ms(self, case):
        if case.is_prefill:
            return self._generate(case.requests, case.context, 1)[1]
        return self._decode_ms(case, TIMED, on_gpu=False)["wall"]

    def gpu_ms(self, case):
        """By kernel."""
        if not case.is_prefill:
            return self._decode_ms(case, PROFILED, on_gpu=True)
        self._in_worker("start_gpu_clock")
        self._generate(case.requests, case.context, 1)
        return self._in_worker("stop_gpu_clock")


def start(folder, dtype, **variables):
    folder.mkdir()
    quantized = {} if dtype == "bf16" else {"quantization_config": w8a8(dtype)}
    (folder / "config.json").write_text(json.dumps(llama_config(MODEL) | quantized))
    # Each compiles from nothing, so that their start-up times compare.
    variables |= {"VLLM_CACHE_ROOT": f"{folder}/cache", "TRITON_CACHE_DIR": f"{folder}/triton"}
    return remote.start(Engine, **LOOPBACK, **variables)


def tune(cache, dtype):
    """In a process of its own, which gives its memory back."""
    flags = {"int8": "--op gemm_dequant --constant-weights", "fp8": "--dtype fp8 --scales row"}
    ms = ",".join(str(case.tokens) for case in CASES)
    command = f"-m lttune tune --model {MODEL} --m {ms} {flags[dtype]}"
    subprocess.run([sys.executable, *command.split(), "-o", cache], check=True)


def load(engines, folder):
    with ThreadPoolExecutor(len(engines)) as pool:
        loads = {
            name: pool.submit(ask, "load", str(folder / name)) for name, ask in engines.items()
        }
    say("start-up: " + ", ".join(f"{name} {done.result():.0f} s" for name, done in loads.items()))


def say(line):
    """The mark sets a result apart from the engines' logs."""
    print(f"== {line}", flush=True)


def compare(label, times_by_case, pairs):
    """Prints each case as it is measured, and then the geomeans."""

    def ratios(gains):
        return ", ".join(f"{a} over {b} {g:.3f}" for (a, b), g in zip(pairs, gains, strict=True))

    rows = []
    for case, times in times_by_case:
        rows.append([remote.speedup(times, *pair) for pair in pairs])
        say(f"{label}, {case}: {remote.medians(times)}; {ratios(rows[-1])}")
    say(f"{label}, geomean: {ratios(map(statistics.geometric_mean, zip(*rows, strict=True)))}")


def wall_times(engines, rounds):
    for case in CASES:
        sides = {name: partial(ask, "wall_ms", case) for name, ask in engines.items()}
        yield case, remote.race(sides, rounds * (PREFILLS_A_ROUND if case.is_prefill else 1))


def busy_times(engines):
    for case in CASES:
        busy = {name: Counter(ask("gpu_ms", case)) for name, ask in engines.items()}
        most = "; ".join(f"{kernel} {ms:.2f}" for kernel, ms in busy["lttune"].most_common(5))
        print(f"lttune's longest kernels in {case}, in ms: {most}", flush=True)
        yield case, {name: [kernels.total()] for name, kernels in busy.items()}


def agrees(engines, stock):
    """The 8-bit sides round differently, so they may differ as much as they do from bf16."""
    found = {name: engines[name]("log_probabilities") for name in ("lttune", stock, "bf16")}

    def distance(a, b):
        return statistics.fmean(abs(p - q) for p, q in zip(found[a], found[b], strict=True))

    apart, noise = distance("lttune", stock), distance(stock, "bf16")
    say(
        f"log-probabilities, mean distance: lttune to {stock} {apart:.3f}, to bf16 "
        f"{distance('lttune', 'bf16'):.3f}; {stock} to bf16 {noise:.3f}; their spread "
        f"{statistics.stdev(found['bf16']):.3f}"
    )
    return apart < 1.5 * noise and distance("lttune", "bf16") < 1.2 * noise


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", choices=("int8", "fp8"), default="int8")
    arguments = parser.parse_args()
    cache, peers = str(folder / "cache.csv"), ("int8", "fp8", "bf16")
    dtype, pairs = arguments.dtype, [(peer, "lttune") for peer in peers]
    engines = {"lttune": start(folder / "lttune", dtype, LTTUNE_CACHE=cache)}
    engines |= {peer: start(folder / peer, peer, LTTUNE_CACHE="") for peer in peers}
    with remote.ending(engines):
        engines["twin"] = start(folder / "twin", dtype, LTTUNE_CACHE="")
        tune(cache, dtype)  # Meanwhile the engines import vLLM, which leaves the GPU alone.
        load(engines, folder)
        compare("wall clock", wall_times(engines, arguments.rounds), [*pairs, (dtype, "twin")])
        is_right = agrees(engines, dtype)
        compare("GPU busy", busy_times({n: engines[n] for n in ("lttune", *peers)}), pairs)
    if not is_right:
        raise SystemExit("lttune disagrees with stock vLLM")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
