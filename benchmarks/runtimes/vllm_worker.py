"""What vllm_engine.py runs inside vLLM's worker: the weights, and clocks around chosen steps."""

import random
import time
from collections import Counter

import torch

from lttune.torch import terms

SCALE, STEP = 2**-11, 8192


class WallClock:
    def __init__(self):
        self._started = time.perf_counter()

    def stop(self):
        return {"wall": 1e3 * (time.perf_counter() - self._started)}


class GpuClock:
    """The GPU's milliseconds by kernel. Where two overlap, the earlier one counts."""

    def __init__(self):
        torch.cuda.synchronize()
        self._profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        self._profile.start()

    def stop(self):
        torch.cuda.synchronize()
        self._profile.stop()
        events = self._profile.profiler.kineto_results.events()
        spans = [
            (e.start_ns(), e.end_ns(), e.name()) for e in events if e.device_type().name == "CUDA"
        ]
        busy, reached = Counter(), 0
        for start, end, name in sorted(spans):
            busy[name[:40]] += max(0, end - max(start, reached)) / 1e6
            reached = max(reached, end)
        return dict(busy)


class DecodeWindow:
    """Times steps in which every request, and nothing else, decodes one token.

    vLLM mixes the first requests' decoding into the last ones' prefill, and its host runs a step
    ahead of the GPU. So the first few such steps are skipped too.
    """

    def __init__(self, requests, skipped, timed, clock):
        self._requests, self._skipped, self._timed = requests, skipped, timed
        self._new_clock = clock
        self._seen, self._clock, self.step_ms = 0, None, None

    def before_step(self, tokens_by_request):
        if not len(tokens_by_request) == sum(tokens_by_request.values()) == self._requests:
            return
        if self._seen == self._skipped:
            self._clock = self._new_clock()
        elif self._seen == self._skipped + self._timed:
            self.step_ms = {name: ms / self._timed for name, ms in self._clock.stop().items()}
            self._clock = None
        self._seen += 1

    def close(self):
        """None if the first request ended before the last was done with its timed steps."""
        if self._clock:
            self._clock.stop()
        return self.step_ms


def fill(name, weight, scales, rotation):
    rows = weight.flatten(0, -2) if weight.stride(-1) == 1 else weight.T
    seeded = torch.Generator(rows.device).manual_seed(random.Random(name).getrandbits(32))
    for first in range(0, len(rows), STEP):  # The card has no room for the float32 of them all.
        part = rows[first : first + STEP]
        values = torch.randn(part.shape, generator=seeded, device=part.device)
        values.mul_(32).round_().clamp_(-127, 127)
        if rotation:
            values, own = terms.quantized(values * SCALE, rotation, torch.int8)
            scales.data.view(-1)[first : first + STEP] = own
        part.copy_(values if part.itemsize == 1 else values.mul_(SCALE))


class Worker:
    """vLLM mixes this into its worker."""

    def peak_gib(self):
        return torch.cuda.max_memory_allocated() / 2**30

    def fill_weights(self):
        """The same random model in every engine. Zeros would draw less power."""
        model = self.model_runner.get_model()
        for name, weight in model.named_parameters():
            if weight.dim() < 2 or "scale" in name:
                weight.data.fill_(SCALE if "scale" in name else 1)
        for name, weight in model.named_parameters():
            if weight.dim() >= 2 and "scale" not in name:
                method = getattr(model.get_submodule(name.rpartition(".")[0]), "quant_method", None)
                rotation = getattr(method, "rotation", 0)
                fill(name, weight.data, rotation and model.get_parameter(f"{name}_scale"), rotation)
        if any("experts" in name for name, _ in model.named_modules()):
            # Or a request's tokens would grow alike, and all choose the same experts.
            model.model.embed_tokens.weight.data *= 64
        torch.cuda.empty_cache()

    def open_window(self, requests, skipped, timed, on_gpu):
        self._window = DecodeWindow(requests, skipped, timed, GpuClock if on_gpu else WallClock)
        execute_model = self.execute_model

        def watched(scheduled):
            self._window.before_step(scheduled.num_scheduled_tokens)
            return execute_model(scheduled)

        self.execute_model = watched

    def close_window(self):
        del self.execute_model
        return self._window.close()

    def start_gpu_clock(self):
        self._gpu_clock = GpuClock()

    def stop_gpu_clock(self):
        return self._gpu_clock.stop()

    def start_host_clock(self):
        model, self._times = self.model_runner.get_model(), []
        registers = model.register_forward_pre_hook, model.register_forward_hook
        self._hooks = [add(lambda *_: self._times.append(time.perf_counter())) for add in registers]

    def stop_host_clock(self):
        for hook in self._hooks:
            hook.remove()
        return 1e3 * (self._times[1] - self._times[0]) if self._times else float("nan")
