"""The paths of older GPUs, from tuning to running, on whichever newer one this is."""

import pytest

import lttune
from tests.gpu.programs import run_python

TUNE_AND_RUN = """
import lttune
from tests.gpu.cases import Case

cache = lttune.tune([(4, 512, 256), (200, 512, 256), (33, 1001, 129)], path="cache.csv")
for dtype in "bfloat16", "float16", "int32":
    for sizes in (4, 512, 256), (200, 512, 256), (33, 1001, 129):
        case = Case(*sizes, dtype, zero_points=dtype == "float16")
        case.check(cache)
        case.check()
print(lttune.explain(200, 512, 256).plan, lttune.explain(200, 512, 256, cache=cache).cached)
"""


@pytest.mark.parametrize(("arch", "default"), [(75, "cuBLASLt"), (80, "ampere"), (89, "ampere")])
def test_tune_and_run_as_on(gpu, tmp_path, arch, default):
    if gpu.arch <= arch:
        pytest.skip(f"needs a GPU after sm_{arch}")
    output = run_python("-c", TUNE_AND_RUN, folder=tmp_path, LTTUNE_ARCH=f"sm_{arch}").stdout
    assert default in output
    assert output.split()[-1] == "True"
    rows = lttune.load(tmp_path / "cache.csv")
    assert {row.origin.gpu for row in rows} == {f"{gpu.name} as sm_{arch}"}
    assert "hopper" not in {row.plan.family for row in rows}
