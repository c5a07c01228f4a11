"""Softmax over more than 2^31 elements, a slice of rows at a time. Needs 30 GB of GPU memory."""

from pathlib import Path

import cupy

import lttune

SHAPE = 2, 16, 8481, 8481
COLUMNS = SHAPE[-1]
SOURCE = Path(__file__).with_suffix(".cu").read_text()
SPACE = {"COLUMNS": [COLUMNS], "BLOCK": [128, 256, 512, 1024], "STREAMING": [0, 1]}

kernel = lttune.Kernel(SOURCE, "softmax", SPACE, lambda params, y, x: (len(x), params["BLOCK"]))
fill = cupy.ElementwiseKernel("", "float32 x", "x = 5 * sinf(i % 1000003)", "fill")


def softmax(x, y):
    x, y = x.reshape(-1, COLUMNS), y.reshape(-1, COLUMNS)
    for rows in lttune.row_slices(len(x), COLUMNS):
        kernel(y[rows], x[rows])


def in_float64(x):
    """Yield the right values, a few rows at a time."""
    for rows in lttune.row_slices(len(x), COLUMNS, limit=2**26):
        powers = cupy.exp(x[rows].astype("float64"))
        yield rows, powers / powers.sum(axis=1, keepdims=True)


def tune(x, y):
    """On the first slice, which is the largest. Its winner serves the others too."""
    first = lttune.row_slices(len(x), COLUMNS)[0]
    expected = cupy.empty_like(x[first])
    for rows, values in in_float64(x[first]):
        expected[rows] = values
    moved = 2 * expected.nbytes
    print(kernel.tune(y[first], x[first], reference={0: expected}, bytes_moved=moved))


def main():
    x = fill(cupy.empty(SHAPE, "float32")).reshape(-1, COLUMNS)
    y = cupy.empty_like(x)
    tune(x, y)
    y.fill(cupy.nan)
    softmax(x, y)
    assert all((abs(y[rows] / values - 1) < 1e-5).all() for rows, values in in_float64(x))
    print(f"All {y.size:,} values are right")


if __name__ == "__main__":
    main()
