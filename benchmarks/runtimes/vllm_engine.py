"""Real vLLM with lttune, against stock vLLM in int8, fp8 and bf16.

python -m benchmarks.runtimes.vllm_engine [dense|experts|fp8]

The engines share the card, each in processes of its own, and are timed in turn. `twin` is a second
stock fp8 engine, which shows the noise. All are compiled, run CUDA graphs up to 128 tokens, and use
vLLM's default attention. lttune must be installed, for its entry point. The engines need 80 GB.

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


CASES = Case(1, 1024), Case(16, 512), Case(64, 128), Case(128, 64), Case(1, 2048, is_prefill=True)
# Decode steps. The spare ones cover those that the first request makes before the last has begun.
SKIPPED, TIMED, PROFILED, SPARE = 4, 24, 8, 12
PREFILLS_A_ROUND = 5


def w8a8(kind):
    bits = {"num_bits": 8, "type": kind, "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": bits | {"strategy": "channel", "dynamic": False},
        "input_activations": bits | {"strategy": "token", "dynamic": True},
    }
    described = {"quant_method": "compressed-tensors", "format": f"{kind}-quantized"}
    return described | {"ignore": ["lm_head"], "config_groups": {"group_0": group}}


class Side(NamedTuple):
    stored: dict | None = None  # The checkpoint's quantization_config.
    flag: str | None = None
    rows: str = ""  # The file that switches the plug-in on.
    skip: str = ""


class Race(NamedTuple):
    preset: str
    fields: dict  # Of a config.json, besides the preset's.
    sides: dict[str, Side]  # The first one tunes.
    pairs: list[tuple[str, str]]  # A peer, and who is compared with it.


INT8, FP8 = w8a8("int"), w8a8("float")
# As Qwen publishes it.
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
BLOCK_FP8["modules_to_not_convert"] = [f"model.layers.{block}.mlp.gate" for block in range(48)]
# So that all engines fit, Llama's head shares the embedding's memory, and Qwen has 20 of 48 blocks.
LLAMA = {"architectures": ["LlamaForCausalLM"], "vocab_size": 128256, "tie_word_embeddings": True}
QWEN = {"architectures": ["Qwen3MoeForCausalLM"], "num_hidden_layers": 20, "norm_topk_prob": True}
KV_TOKENS = 16000  # 128 x 64 grows to 14,336.
FLAG_ROWS, FP8_ROWS = "lttune/vllm.csv", "fp8.csv"
FLAG, BF16 = Side(flag="lttune"), Side()
RACES = {
    "dense": Race(
        "llama-3.1-8b",
        LLAMA,
        {"flag": FLAG, "plugin": Side(INT8, rows=FLAG_ROWS), "int8": Side(INT8)}
        | {"fp8": Side(FP8), "twin": Side(FP8), "bf16": BF16},
        [("fp8", "flag"), ("int8", "plugin"), ("bf16", "flag"), ("fp8", "twin")],
    ),
    "experts": Race(
        "qwen3-30b-a3b",
        QWEN,
        {"flag": FLAG, "fp8": Side(BLOCK_FP8), "twin": Side(BLOCK_FP8), "bf16": BF16},
        [("fp8", "flag"), ("bf16", "flag"), ("fp8", "twin")],
    ),
    "fp8": Race(
        "llama-3.1-8b",
        LLAMA,
        {"flag": Side(FP8, "lttune"), "mixed": Side(FP8, "lttune", skip="*.down_proj")}
        | {"plugin": Side(FP8, rows=FP8_ROWS), "fp8": Side(FP8), "twin": Side(FP8), "bf16": BF16},
        [("fp8", ours) for ours in ("flag", "mixed", "plugin", "twin")],
    ),
}


def model_config(race):
    sizes = json.loads((data_folder("shapes") / f"{race.preset}.json").read_bytes())
    usual = {"num_hidden_layers": 32, "max_position_embeddings": 8192, "dtype": "bfloat16"}
    return sizes | usual | race.fields


class Engine:
    def __init__(self):
        import vllm

        self._new_llm, self._sampling = vllm.LLM, vllm.SamplingParams

    def load(self, folder, flag):
        """Returns the seconds that it took, and the most GiB that PyTorch held meanwhile."""
        config = json.loads(Path(folder, "config.json").read_text())
        heads = config["num_hidden_layers"] * config["num_key_value_heads"]
        started = time.perf_counter()
        self._llm = self._new_llm(
            folder,
            quantization=flag,
            load_format="dummy",
            skip_tokenizer_init=True,
            gpu_memory_utilization=0.05,  # Only what must be free as it starts.
            kv_cache_memory_bytes=KV_TOKENS * heads * 2 * 128 * 2,
            max_num_batched_tokens=4096,
            max_model_len=4096,
            max_num_seqs=max(case.requests for case in CASES),
            enable_prefix_caching=False,
            compilation_config={
                "cudagraph_capture_sizes": [case.tokens for case in CASES if not case.is_prefill]
            },
            worker_extension_cls="benchmarks.runtimes.vllm_worker.Worker",
        )
        found = time.perf_counter() - started, self._in_worker("peak_gib")
        self._in_worker("fill_weights")
        return found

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

    def host_ms(self, case):
        """For the model's own launches in a prefill."""
        self._in_worker("start_host_clock")
        self._generate(case.requests, case.context, 1)
        return self._in_worker("stop_host_clock")

    def gpu_ms(self, case):
        """By kernel."""
        if not case.is_prefill:
            return self._decode_ms(case, PROFILED, on_gpu=True)
        self._in_worker("start_gpu_clock")
        self._generate(case.requests, case.context, 1)
        return self._in_worker("stop_gpu_clock")


def start(folder, config, side):
    folder.mkdir()
    quantized = {"quantization_config": side.stored} if side.stored else {}
    (folder / "config.json").write_text(json.dumps(config | quantized))
    # Each compiles from nothing, so that their start-up times compare.
    variables = {"VLLM_CACHE_ROOT": f"{folder}/cache", "TRITON_CACHE_DIR": f"{folder}/triton"}
    variables |= {"XDG_CACHE_HOME": str(folder.parent), "LTTUNE_KERNEL_DIR": ""}
    variables["LTTUNE_CACHE"] = side.rows and str(folder.parent / side.rows)
    variables["LTTUNE_SKIP"] = side.skip
    # That would take minutes, to compile the kernels for token counts that never come here.
    variables["VLLM_DEEP_GEMM_WARMUP"] = "skip"
    return remote.start(Engine, **LOOPBACK, **variables)


def tune_fp8(race, cache):
    """In a process of its own, which gives its memory back."""
    ms = ",".join(str(case.tokens) for case in CASES)
    command = f"-m lttune tune --model {race.preset} --m {ms} --dtype fp8 --scales row"
    subprocess.run([sys.executable, *command.split(), "-o", cache], check=True)


def load(engines, race, folder):
    """The flag's engine has the GPU to itself until it has tuned."""
    cache = folder / FLAG_ROWS
    with ThreadPoolExecutor(len(engines)) as pool:
        loads = {}
        for name, side in race.sides.items():
            loads[name] = pool.submit(engines[name], "load", str(folder / name), side.flag)
            while not cache.exists() and not loads[name].done():
                time.sleep(0.2)
            if not cache.exists():
                raise SystemExit(f"lttune did not tune: {loads[name].exception()}")
    for name, done in loads.items():
        say("{}: start-up {:.0f} s, peak memory {:.1f} GiB".format(name, *done.result()))


def warm_up(engines):
    """All at once, as each compiles kernels for the token counts that it meets."""
    with ThreadPoolExecutor(len(engines)) as pool:
        for case in CASES:
            list(pool.map(lambda ask, case=case: ask("wall_ms", case), engines.values()))
        list(pool.map(lambda ask: ask("log_probabilities"), engines.values()))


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


def busy_times(engines, ours):
    for case in CASES:
        busy = {name: Counter(ask("gpu_ms", case)) for name, ask in engines.items()}
        for name in ours, "fp8":
            most = "; ".join(f"{kernel} {ms:.2f}" for kernel, ms in busy[name].most_common(10))
            print(f"{name}'s longest kernels in {case}, in ms: {most}", flush=True)
        yield case, {name: [kernels.total()] for name, kernels in busy.items()}


def agrees(engines, pairs):
    """The 8-bit sides round differently, so they may differ as much as they do from bf16."""
    found = {name: ask("log_probabilities") for name, ask in engines.items()}

    def distance(a, b="bf16"):
        return statistics.fmean(abs(p - q) for p, q in zip(found[a], found[b], strict=True))

    listed = ", ".join(f"{name} {distance(name):.3f}" for name in found)
    say(f"log-probabilities, from bf16's: {listed}; spread {statistics.stdev(found['bf16']):.3f}")
    return all(
        distance(ours, peer) < 1.5 * distance(peer) and distance(ours) < 1.2 * distance(peer)
        for peer, ours in pairs
        if peer != "bf16"
    )


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("race", nargs="?", choices=RACES, default="dense")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    race = RACES[arguments.race]
    config, (ours, *_), engines = model_config(race), race.sides, {}
    with remote.ending(engines):
        for name, side in race.sides.items():
            engines[name] = start(folder / name, config, side)
        if arguments.race == "fp8":
            # Meanwhile the engines import vLLM, which leaves the GPU alone.
            tune_fp8(race, folder / FP8_ROWS)
        load(engines, race, folder)
        warm_up(engines)
        compare("wall clock", wall_times(engines, arguments.rounds), race.pairs)
        sides = {name: partial(ask, "host_ms", CASES[-1]) for name, ask in engines.items()}
        say(f"the host's time to launch a prefill: {remote.medians(remote.race(sides, 9))}")
        is_right = agrees(engines, race.pairs)
        compare("GPU busy", busy_times(engines, ours), race.pairs)
    if not is_right:
        raise SystemExit("lttune disagrees with stock vLLM")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
