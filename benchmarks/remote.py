"""An object in a process of its own, so that several can start up at once."""

import multiprocessing
import os
import random
import statistics
from contextlib import contextmanager, suppress


def _serve(pipe, variables, kind, arguments):
    os.environ.update(variables)
    served = kind(*arguments)
    while request := pipe.recv():
        pipe.send(getattr(served, request[0])(*request[1:]))


def start(kind, *arguments, **variables):
    """Return ask(method, *arguments), for a new `kind` in this environment. ask() ends it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=_serve, args=(theirs, variables, kind, arguments)).start()
    theirs.close()

    def ask(*request):
        ours.send(request)
        return ours.recv() if request else None

    return ask


@contextmanager
def ending(remotes):
    try:
        yield remotes
    finally:
        for ask in remotes.values():
            with suppress(OSError):
                ask()


def race(sides, rounds):
    """What each side returns in each round. They take turns, and a first round warms up."""
    found = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name in random.sample(list(sides), len(sides)):
            found[name].append(sides[name]())
    return {name: values[1:] for name, values in found.items()}


def speedup(times, peer, name):
    """The median of each round's ratio.

    A shared host's speed jumps by a fifth for many rounds at a time, so two sides' medians may
    come from different speeds.
    """
    return statistics.median(a / b for a, b in zip(times[peer], times[name], strict=True))


def medians(times):
    return ", ".join(f"{name} {statistics.median(ms):.2f} ms" for name, ms in times.items())


def show(label, times, rivals=()):
    """Our sides' speed-ups over the fastest of the `rivals` that ran, and over the side "bf16"."""
    print(f"{label}: {medians(times)}")
    ours = [name for name in times if name not in ("bf16", *rivals)]
    fastest = sorted(times.keys() & rivals, key=lambda name: statistics.median(times[name]))[:1]
    for peer in dict.fromkeys((*fastest, "bf16")):
        gains = (f"{name} {speedup(times, peer, name):.3f}" for name in ours)
        print(f"  {peer} over {', '.join(gains)}", flush=True)
