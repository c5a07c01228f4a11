import pytest

import lttune
from lttune.core.problem import Problem, Shape
from lttune.runtime.recording import Recorder
from lttune.workloads.shape_files import read_shapes


def test_shapes_are_on_disk_before_the_counts_are_saved(tmp_path):
    path = tmp_path / "met.csv"
    count = Recorder(path).counter(Problem(5, 64, 32), cached=False)
    count()
    count()
    assert read_shapes(path) == [Shape(5, 64, 32)]


def test_counts_of_several_programs_add_up(tmp_path):
    path = tmp_path / "met.csv"
    recorders = Recorder(path), Recorder(path)
    for recorder in recorders:
        for m in (7, 1, 7, 7):
            recorder.counter(Problem(m, 64, 32, "gemm_dequant"), cached=m == 1)()
    for recorder in recorders * 2:
        recorder.save()
    assert path.read_text().splitlines() == [
        "M,K,N,dtype,op,cached,count,outDtype,variant",
        "1,64,32,int8,gemm_dequant,yes,2,,",
        "7,64,32,int8,gemm_dequant,no,6,,",
    ]


def test_a_file_that_ends_with_the_count_takes_float_shapes_with_their_variant(tmp_path):
    path = tmp_path / "met.csv"
    path.write_text("M,K,N,dtype,op,cached,count\n1,64,32,int8,gemm,yes,2\n")
    Recorder(path).counter(Problem(5, 64, 32, "gemm", "float16", "float32", "bias"), False)()
    assert read_shapes(path) == [Shape(1, 64, 32), Shape(5, 64, 32, "float16", "float32", "bias")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("M,K,N\n1,2,3\n", "another name"),
        ("M,K,N,dtype,op,cached,count\n1,2,3\n", "line 2: the row is cut short"),
    ],
)
def test_another_file_is_left_as_it_is(tmp_path, text, message):
    path = tmp_path / "mine.csv"
    path.write_text(text)
    with pytest.raises(lttune.Error, match=message):
        Recorder(path)
    assert path.read_text() == text
