import base64
import re

import pytest

from lttune.cache.entry import Origin, Settings, Source
from lttune.report import page, plots
from lttune.report.limits import limit_ms
from lttune.report.points import Point
from tests.cache.samples import dequant, entry

SXM = Origin(Source.MEASURED, "NVIDIA H100 80GB HBM3", "13.1.0")


@pytest.mark.parametrize(
    ("row", "expected_ms"),
    [
        (entry(1, 1000, 2000, origin=SXM), (1000 + 2e6 + 8000) / 3350e6),
        (entry(1, 1000, 2000, origin=SXM, kind=dequant()), (1000 + 2e6 + 4000) / 3350e6),
        (entry(10**4, 10**4, 10**4, origin=SXM), 2 / 1.979),
        (entry(10**4, 10**4, 10**4, origin=SXM, kind=("gemm", "float16", "float16")), 2 / 0.989),
        (entry(origin=SXM, kind=("gather_gemm_scatter", "float16", "float16")), None),
        (entry(origin=Origin(gpu="NVIDIA H200 NVL")), None),
    ],
)
def test_the_limit(row, expected_ms):
    assert limit_ms(row) == pytest.approx(expected_ms)


@pytest.mark.parametrize(
    ("origin", "title", "value"),
    [(SXM, "Share of the hardware's limit (%)", 100 / 1.979), (Origin(), "TOPS", 1000)],
)
def test_the_plotted_values(origin, title, value):
    row = entry(10**4, 10**4, 10**4, origin=origin, time_ms=2.0, default_time_ms=3.0)
    time, speedup, efficiency = plots.figure([Point.of(row)]).axes
    assert [line.get_xydata().tolist() for line in time.lines[:2]] == [[[1e4, 3e3]], [[1e4, 2e3]]]
    assert speedup.lines[0].get_ydata() == [1.5]
    assert efficiency.get_title() == title
    assert efficiency.lines[0].get_ydata() == pytest.approx([value])


def test_the_page_lists_winners_and_names_its_figures():
    origin = Origin(Source.REPLAYED, SXM.gpu, "13.1.0", Settings(warm=True))
    text = page.page([entry(10**4, 10**4, 10**4, origin=origin, time_ms=2, default_time_ms=3)], "c")
    cells = ["10000", "3000.0", "2000.0", "1.50x", "1000.0", "51%", "cuBLASLt 21: 64x64"]
    assert re.findall("<td>(.*?)</td>", text) == cells
    assert all(words in text for words in ("3350 GB/s", "1979 TOPS", "replayed", "warm weights"))
    assert all(to.startswith(("data:", "#")) for to in re.findall('(?:src|href)="(.*?)"', text))


def test_names_stay_text():
    name = r"<script>$\bad{$"
    text = page.page([entry(origin=Origin(gpu=name, cublaslt=name), kind=(name,) * 4)], name)
    assert "<script" not in text
    assert r"no datasheet figures for &lt;script&gt;$\bad{$" in text
    (image,) = re.findall('base64,(.*?)"', text)
    assert b"bad{" not in base64.b64decode(image)


@pytest.mark.parametrize("time_ms", [0.0, 1e-320, 1e308])
def test_a_time_that_is_no_measurement_is_left_out(time_ms):
    text = page.page([entry(time_ms=time_ms, default_time_ms=time_ms)], "c")
    assert re.findall("<td>(.*?)</td>", text)[1:6] == ["-"] * 5


def test_groups_share_the_plots_and_every_winner_is_listed(monkeypatch):
    monkeypatch.setattr(page, "MAX_PLOTTED_LAYERS", 2)
    text = page.page([entry(k=16), entry(k=32), entry(k=48), entry(k=64, kind=dequant())], "c")
    assert re.findall(r'alt="[^"]*K = (\d+)', text) == ["16", "64"]
    assert "Only 2 of 4 layers" in text
    assert text.count("<table>") == 4
