"""Inductor's code, which gives the runtime a key in the place of its arrays' layouts."""

import torch

import lttune.torch.graph.direct  # Before it could take the stand-in for the real function.
import lttune.torch.linear
from lttune.core.layer import Epilogue, Prologue, Weight, parts_of
from lttune.torch import plain


def test_calls_share_a_key_only_if_they_differ_in_nothing_but_addresses(monkeypatch):
    calls = []

    def run_compiled(key, x, cache, *values):
        given = [(a.shape, a.stride(), a.dtype) if torch.is_tensor(a) else a for a in (x, *values)]
        calls.append((key, (cache, *given)))
        return plain.linear(x, *parts_of(values))

    monkeypatch.setattr(lttune.torch.linear, "run_compiled", run_compiled)

    def layers(x, w, scale, norm_weight):
        variants = (
            (Prologue(), Epilogue()),
            (Prologue(), Epilogue(gate="silu")),
            (Prologue(), Epilogue(scale)),
            (Prologue(norm_weight, 0.5), Epilogue()),
            (Prologue(norm_weight, 0.25), Epilogue()),
        )
        return [lttune.torch.linear.linear(x, Weight(w, scale), *parts) for parts in variants]

    run = torch.compile(layers, fullgraph=True, dynamic=True, options={"fx_graph_cache": False})
    for m, k, n, padding in (
        (3, 32, 8, 2),
        (5, 32, 8, 2),
        (5, 32, 10, 2),
        (5, 32, 8, 4),
        (3, 32, 8, 2),
    ):
        x, w = torch.randn(m, k + padding)[:, :k], torch.ones(n, k, dtype=torch.int8)
        given = x, w, torch.rand(n), torch.rand(k)
        assert all(map(torch.equal, run(*given), layers(*given)))
    assert (len(calls), len(set(calls)), len(dict(calls))) == (25, 20, 20)
