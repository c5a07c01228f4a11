"""What lttune.Kernel does before it needs a GPU."""

import itertools
import struct
from pathlib import Path

import numpy as np
import pytest

import lttune
from lttune.cuda import compiling, nvrtc
from lttune.cuda.user_launch import launch_sizes, packed
from lttune.ops.custom.operation import UserKernel
from tests.dry_gpu import A100

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "../x"}, "name must be a C identifier"),
        ({"space": {"A B": [1]}}, "a key of space"),
        ({"space": {"A": []}}, "must list whole numbers"),
        ({"space": {"A": 4}}, "must list whole numbers"),
        ({"space": {"A": ["float"]}}, "must list whole numbers"),
        ({"space": [1]}, "must map"),
        ({"space": {"A": itertools.count()}}, "over 1024 variants"),
        ({"space": dict.fromkeys("ABCDEFGH", range(999))}, "over 1024 variants"),
        ({"source": EXAMPLES / "encoder.cu"}, "the text of the kernel"),
    ],
)
def test_a_wrong_kernel_is_refused(changes, message):
    with pytest.raises(lttune.Error, match=message):
        lttune.Kernel(**{"source": "", "name": "k", "space": {}, "launch": print} | changes)


def test_numbers_take_the_size_of_their_parameter():
    assert packed(0, -2, 4) + packed(1, 2**40, 8) == struct.pack("=iq", -2, 2**40)
    assert packed(0, 0.5, 4) + packed(1, 0.5, 8) == struct.pack("=fd", 0.5, 0.5)
    assert packed(0, np.uint32(2**31), 4) == struct.pack("I", 2**31)


@pytest.mark.parametrize(("value", "size"), [(2**31, 4), (np.int64(1), 4), (0.5, 2), (1j, 8)])
def test_a_number_that_does_not_fit_is_never_cut(value, size):
    with pytest.raises(lttune.Error, match=f"argument 3, .* of {size} bytes"):
        packed(3, value, size)


def test_grids_and_blocks_have_up_to_three_sizes():
    assert launch_sizes((np.int64(5), (8, 4))) == [5, 1, 1, 8, 4, 1, 0]
    assert launch_sizes(((1, 2, 3), 32, 64)) == [1, 2, 3, 32, 1, 1, 64]
    for wrong in 5, (5,), (2.5, 32), (2**31, 32), ((1, 1, 1, 1), 32), (-1, 32):
        with pytest.raises(lttune.Error, match="launch must return"):
            launch_sizes(wrong)


@pytest.mark.parametrize(
    ("name", "macros"),
    [
        ("encoder", {"SHARE": 2, "BLOCK": 64}),
        ("softmax", {"COLUMNS": 8481, "BLOCK": 512, "STREAMING": 1}),
    ],
)
def test_the_examples_compile_and_are_kept_by_their_text(name, macros, kernel_folder):
    prefix = "#define FLOAT __nv_bfloat16\nconstexpr unsigned T = 8, C = 64;\n"
    text = prefix + (EXAMPLES / f"{name}.cu").read_text()
    builds = (nvrtc.Build(name, tuple(macros.items()), each) for each in (text, f"{text}\n"))
    first, second = (compiling.cubin(A100, build) for build in builds)
    assert len(list(kernel_folder.glob("*.cubin"))) == 2
    assert first[:4] == second[:4] == b"\x7fELF"


def test_a_kernel_has_the_key_that_existing_caches_hold():
    arrays = (0, np.dtype("float32"), (5, 3, 2)), (2, np.dtype("int32"), (7,))
    problem = UserKernel("// source", "Scale", print, dependent=False).problem(arrays)
    assert problem == (5, 1, 6, "kernel", "float32", "float32", "scale_2e227ee14af41a65")
