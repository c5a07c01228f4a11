import re
import struct

import pytest

from lttune.core.resources import data_folder
from lttune.cuda import nvrtc, structs
from tests.kernels.test_compilation import JOBS

BUILDS = {build.source: (build, arch) for build, arch in JOBS}


@pytest.mark.parametrize("source", BUILDS)
def test_the_compiler_lays_every_argument_out_as_we_do(source):
    (build, arch), folder = BUILDS[source], data_folder("cuda_src")
    text = (folder / f"{source}.cu").read_text()
    kernels = re.findall(r"__global__ void[^{]*?(\w+)\(const ", text)
    assert len(kernels) == text.count("__global__")
    for kernel in kernels:
        name, layout = structs.argument_of(f"{source}.cu", kernel)
        text += f"static_assert(sizeof({name}) == {layout.size_bytes});\n"
        for path, offset, code in layout.fields:
            text += f"static_assert(__INTADDR__(&(({name}*)0)->{path[1:]}) == {offset});\n"
            text += f"static_assert(sizeof({name}{{}}{path}) == {struct.calcsize(code)});\n"
    assert nvrtc.compile_build(build._replace(text=text), arch, f"-I{folder}")[1] == ""


FILL = "checking/bench.cu", "fill"
FIXED = {"count": -2, "random_mask": 4, "fixed_bits": 5}


@pytest.mark.parametrize(
    ("late", "given"),
    [
        (("words", "seed"), (1, 3)),
        (("seed", "words"), (3, 1, "more")),
        (("words", "count", "seed"), (1, "fixed", 3)),
    ],
)
def test_late_fields_go_between_the_fixed_ones(late, given):
    (pack, pick), pieces = structs.template(*FILL, late, FIXED)
    assert pack(*pick(pieces + given)) == struct.pack("QqQQQ", 1, -2, 3, 4, 5)


@pytest.mark.parametrize(
    ("late", "message"),
    [
        (("words",), "no value for its field seed"),
        (("words", "seed", "salt"), r"lacks \['salt'\]"),
    ],
)
def test_names_that_differ_from_the_kernels_are_an_error(late, message):
    with pytest.raises(TypeError, match=message):
        structs.template(*FILL, late, FIXED)
