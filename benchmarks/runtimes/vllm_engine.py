"""Real vLLM on Llama-3.1-8B's shape: with the plug-in, stock on the same 8-bit model, and in bf16.

python -m benchmarks.runtimes.vllm_engine [--dtype fp8]

The engines share the card, each in processes of its own, and are timed in turn. `twin` is a second
stock engine, which shows the noise. They are compiled and run CUDA graphs. lttune must be
installed, for its entry point. A decode step's time is the difference between a long and a short
generation, over the difference in their lengths.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from benchmarks import remote
from benchmarks.runtimes.vllm_settings import LOOPBACK
from lttune.core.resources import data_folder

BATCHES, PREFILL, PROMPT, SHORT, LONG = (1, 16, 64, 256), 2048, 32, 8, 56
NOISY = (256, "prefill")  # The first waits for the host, and the second is a single step.
PAIRS = ("stock", "lttune"), ("stock", "twin"), ("bf16", "lttune")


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


class Worker:
    """vLLM mixes this into its worker."""

    def fill_weights(self):
        """The same random model in every engine. Zeros would draw less power."""
        import torch

        scale = 0.02 / 32
        for name, weight in self.model_runner.get_model().named_parameters():
            if weight.dim() == 1 or name.endswith("scale"):
                weight.data.fill_(scale if name.endswith("scale") else 1)
                continue
            rows = weight.data if weight.stride(1) == 1 else weight.data.T
            seeded = torch.Generator("cuda").manual_seed(random.Random(name).getrandbits(32))
            values = torch.randn(rows.shape, generator=seeded, device="cuda")
            values.mul_(32).round_().clamp_(-127, 127)
            rows.copy_(values if rows.itemsize == 1 else values.mul_(scale))
        torch.cuda.empty_cache()

    def watch_gpu(self):
        import torch

        self.watch = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self.watch.start()

    def busy_ms(self):
        """The GPU's time by kernel. Where two overlap, the earlier one counts."""
        self.watch.stop()
        events = self.watch.profiler.kineto_results.events()
        spans = [
            (e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type().name == "CUDA"
        ]
        busy, reached = Counter(), 0
        for start, end, name in sorted(spans):
            busy[name[:40]] += max(0, end - max(start, reached)) / 1e6
            reached = max(reached, end)
        return dict(busy)


class Engine:
    def __init__(self, folder):
        started = time.perf_counter()
        import vllm

        self._sampling = vllm.SamplingParams
        self._llm = vllm.LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            attention_backend="TRITON_ATTN",
            gpu_memory_utilization=0.2,
            kv_cache_memory_bytes=3328 << 20,  # The largest batch fits, and so do four engines.
            max_model_len=2 * PREFILL,
            max_num_seqs=max(BATCHES),
            enable_prefix_caching=False,
            compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
            worker_extension_cls="benchmarks.runtimes.vllm_engine.Worker",
        )
        self._start_s = time.perf_counter() - started
        self._llm.collective_rpc("fill_weights")

    def start_s(self):
        return self._start_s

    def _generate(self, batch, length, tokens, **options):
        rng = random.Random(length)
        prompts = [
            {"prompt_token_ids": rng.choices(range(1000, 9000), k=length)} for _ in range(batch)
        ]
        sampling = self._sampling(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **options
        )
        return self._llm.generate(prompts, sampling, use_tqdm=False)

    def log_probabilities(self):
        """Of each token of prompts that meet the decode kernel, graphs and neither."""
        outputs = [self._generate(1, n, 1, prompt_logprobs=0)[0] for n in (2, 7, 16, 60, 300)]
        pairs = (zip(o.prompt_token_ids[1:], o.prompt_logprobs[1:], strict=True) for o in outputs)
        return [found[token].logprob for each in pairs for token, found in each]

    def _step(self, case, measure):
        if case == "prefill":
            return measure(1, PREFILL, 1)
        short, long = (measure(case, PROMPT, tokens) for tokens in (SHORT, LONG))
        return {name: (ms - short.get(name, 0)) / (LONG - SHORT) for name, ms in long.items()}

    def wall_ms(self, case):
        def measure(*sizes):
            started = time.perf_counter()
            self._generate(*sizes)
            return {"wall": 1e3 * (time.perf_counter() - started)}

        return self._step(case, measure)["wall"]

    def gpu_ms(self, case):
        def measure(*sizes):
            self._llm.collective_rpc("watch_gpu")
            self._generate(*sizes)
            return self._llm.collective_rpc("busy_ms")[0]

        return self._step(case, measure)


def start(folder, name, config, **variables):
    model = Path(folder, name)
    model.mkdir()
    (model / "config.json").write_text(json.dumps(config))
    # Each compiles from nothing, so that their start-up times compare.
    variables |= {"VLLM_CACHE_ROOT": f"{model}/cache", "TRITON_CACHE_DIR": f"{model}/triton"}
    return remote.start(Engine, str(model), **LOOPBACK, **variables)


def tuned_cache(folder, dtype):
    import lttune
    from benchmarks import harness

    print(harness.machine())
    shapes, path = harness.model_shapes(ms=(*BATCHES, PREFILL)), f"{folder}/cache.csv"
    if dtype == "int8":
        lttune.tune(shapes, op="gemm_dequant", constant_weights=True, path=path)
    else:
        lttune.tune(shapes, dtype=dtype, scales="row", path=path)
    return path


def check_agreement(engines):
    """The 8-bit sides round differently, so they may differ as much as they do from bf16."""
    found = {name: ask("log_probabilities") for name, ask in engines.items()}

    def distance(a, b):
        return statistics.fmean(abs(p - q) for p, q in zip(found[a], found[b], strict=True))

    apart, noise = distance("lttune", "stock"), distance("stock", "bf16")
    print(
        f"log-probabilities, mean distance: lttune to stock {apart:.3f}, to bf16 "
        f"{distance('lttune', 'bf16'):.3f}; stock to bf16 {noise:.3f}; their spread "
        f"{statistics.stdev(found['bf16']):.3f}"
    )
    if not (apart < 1.5 * noise and distance("lttune", "bf16") < 1.2 * noise):
        raise SystemExit("lttune disagrees with stock vLLM")


def show(label, gains):
    ratios = (f"{a} over {b} {gain:.3f}" for (a, b), gain in zip(PAIRS, gains, strict=True))
    print(f"{label}; {', '.join(ratios)}", flush=True)


def race(engines, rounds):
    rows = []
    for case in *BATCHES, "prefill":
        sides = {name: partial(ask, "wall_ms", case) for name, ask in engines.items()}
        wall = remote.race(sides, rounds * (5 if case in NOISY else 1))
        rows.append([remote.speedup(wall, *pair) for pair in PAIRS])
        show(f"{case}, a step: {remote.medians(wall)}", rows[-1])
    show("geomean", map(statistics.geometric_mean, zip(*rows, strict=True)))


def profile(engines):
    for case in *BATCHES, "prefill":
        for name in "lttune", "stock":
            busy = Counter(engines[name]("gpu_ms", case))
            most = "; ".join(f"{kernel} {ms:.2f}" for kernel, ms in busy.most_common(5))
            print(f"{case}, {name}, GPU ms a step: {busy.total():.2f} ({most})", flush=True)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", choices=("int8", "fp8"), default="int8")
    arguments, config = parser.parse_args(), llama_config("llama-3.1-8b")
    quantized = config | {"quantization_config": w8a8(arguments.dtype)}
    cache = tuned_cache(folder, arguments.dtype)
    engines = {
        "lttune": start(folder, "lttune", quantized, LTTUNE_CACHE=cache),
        "stock": start(folder, "stock", quantized),
        "twin": start(folder, "twin", quantized),
        "bf16": start(folder, "bf16", config),
    }
    with remote.ending(engines):
        starts = [f"{name} {ask('start_s'):.0f} s" for name, ask in engines.items()]
        print("start-up:", ", ".join(starts), flush=True)
        race(engines, arguments.rounds)
        check_agreement(engines)
        profile(engines)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
