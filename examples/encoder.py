"""Tune a kernel of your own: GPT-2's encoder, in three variants and six block sizes."""

import math
from pathlib import Path

import cupy
import ml_dtypes
import numpy

import lttune

B, T, C, V = 8, 1024, 768, 50257
C_TYPES = {ml_dtypes.bfloat16: "__nv_bfloat16", numpy.float32: "float"}
SOURCE = Path(__file__).with_suffix(".cu").read_text()
SPACE = {"SHARE": range(3), "BLOCK": [32, 64, 128, 256, 512, 1024]}


def launch(params, out, tokens, wte, wpe, rows):
    threads_per_row = (1, C, C * out.itemsize // 16)[params["SHARE"]]
    return math.ceil(rows * threads_per_row / params["BLOCK"]), params["BLOCK"]


def tuned_encoder(dtype, dependent=True):
    random = numpy.random.default_rng(0)
    tokens = random.integers(V, size=(B, T), dtype="int32")
    wte, wpe = (random.standard_normal((rows, C), "float32").astype(dtype) for rows in (V, T))
    expected = wte[tokens] + wpe

    source = f"#define FLOAT {C_TYPES[dtype]}\nconstexpr unsigned T = {T}, C = {C};\n{SOURCE}"
    encoder = lttune.Kernel(source, "encode", SPACE, launch, dependent=dependent)
    out = cupy.empty((B, T, C), dtype)
    arguments = out, *map(cupy.array, (tokens, wte, wpe)), B * T
    moved = 2 * expected.nbytes + wpe.nbytes
    print(encoder.tune(*arguments, reference={0: expected}, rtol=0, bytes_moved=moved))

    out.fill(0)
    encoder(*arguments)
    assert (out.get() == expected).all()
    return encoder


if __name__ == "__main__":
    for dtype in C_TYPES:
        print(dtype.__name__)
        tuned_encoder(dtype)
