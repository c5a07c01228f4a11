import os
from pathlib import Path

import pytest

from lttune.core.problem import Shape
from lttune.errors import CacheWarning, FileError
from lttune.workloads import grids
from lttune.workloads.grids import paddle_ms
from lttune.workloads.shape_files import read_shapes
from tests.cache.samples import FORMAT_1

PADDLE_REST = ",21,0,0,15,2,1,24,0,0.01\n"


@pytest.mark.parametrize(
    "text",
    [
        "M,K,N\n8,64,32\n1,16,48\n",
        "M,K,N,dtype\n8,64,32,INT8\n1,16,48\n8,64,32,int8\n",
        "\ufeffMy model\n\nlayer;n;k;m\nup;32;64;8,0\ndown;48;16;1\n;;;\n",
        f"8,64,32{PADDLE_REST}1,16,48{PADDLE_REST}8,64,32{PADDLE_REST}",
        f"Old GPU\n8,64,32{PADDLE_REST}\n1,16,48{PADDLE_REST}".replace(",", ";").replace(".", ","),
    ],
)
def test_shapes_keep_their_order_without_repeats(read, text):
    assert read(text) == [Shape(8, 64, 32), Shape(1, 16, 48)]


def test_a_file_without_m_gets_paddles_values(read):
    assert read("K,N\n64,32\n") == [Shape(m, 64, 32) for m in paddle_ms()]


def test_other_columns_in_place_of_m_get_a_warning(read):
    text = "tokens,K,N,dtype,layer\n8,64,32,int8,up\n"
    with pytest.warns(CacheWarning, match="37 default values of M .* columns: tokens, layer"):
        assert read(text) == [Shape(m, 64, 32) for m in paddle_ms()]
    assert read(text, [2]) == [Shape(2, 64, 32)]


def test_a_table_may_come_from_a_pipe():
    source, sink = os.pipe()
    os.write(sink, b"M,K,N\n8,64,32\n")
    os.close(sink)
    assert read_shapes(Path(f"/dev/fd/{source}")) == [Shape(8, 64, 32)]
    os.close(source)


def test_given_values_of_m_replace_the_files(read):
    assert read("M,K,N\n8,64,32\n9,64,32\n", [2]) == [Shape(2, 64, 32)]


def test_a_cache_is_a_shapes_file():
    assert read_shapes(FORMAT_1) == [Shape(m, 1024, 2048) for m in (1, 64, 512)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,64,32\n", "no header row with the columns K and N"),
        ("M,K,N\n", "a header but no shapes"),
        ("M,K,N\n1,64\n", "line 2: N is empty"),
        ("M,K,N\n0,64,32\n", "line 2: M must be from 1"),
        ("M,K,N\n#DIV/0!,64,32\n", "line 2: M is '#DIV/0!'"),
        ("K,N\n131072,32\n", "line 2: K = 131072 could overflow"),
        ("K;N\n4.096;32\n", "line 2: K is '4.096': .* digit separators"),
        ("K,N,dtype\n64,32,int4\n", "line 2: dtype must be .* not 'int4'"),
        ("K,N,dtype,variant\n64,32,fp16,relu\n", "line 2: variant must be"),
        ("K,N,dtype,outDtype\n64,32,fp16,bf16\n", "line 2: the output's dtype must be"),
        ('M,K,N\n1,64,32\n"2,64,32\n3,64,32\n', "check the quotes on line 3"),
        ("M,K,N,out_dtype,outDtype\n1,64,32\n", "the column outDtype twice"),
        ("1,64,32,5\n", "line 1: .* needs a header row"),
        ("GemmTunableOp_Half_TN,tn_32_8\n", "line 1: .* is not a TunableOp row"),
    ],
)
def test_a_bad_file_gets_a_message_with_the_cause(read, text, message):
    with pytest.raises(FileError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("M,K,N,splitK,us\n8,64,32,0,9.1\n16,262144,8,4,88.0\n", "line 3: K = 262144 could"),
        ("M,K,N\n#DIV/0!,64,32\n8,64,32\n", "line 2: M is '#DIV/0!'"),
        ("M,K,N\n1,4,096,32\n8,64,32\n", "line 2: the row has 4 cells"),
        ("M,K,N,dtype\n1,16,48,int4\n8,64,32,int8\n", "line 2: dtype must be"),
        (f"8,64,32{PADDLE_REST}1,16,4", "line 2: Paddle's cache has 12 cells a row, not 3"),
        (f"1,16,48,21,0\n8,64,32{PADDLE_REST}", "line 1: Paddle's cache has 12 cells"),
        (f"1,x,32{PADDLE_REST}8,64,32{PADDLE_REST}", "line 1: K is 'x'"),
    ],
)
def test_a_bad_row_is_named_and_costs_no_other(read, text, cause):
    with pytest.warns(CacheWarning, match=f"left out 1 of 2 rows:\n  {cause}"):
        assert read(text) == [Shape(8, 64, 32)]


def test_of_many_bad_rows_the_first_few_are_named(read):
    with pytest.warns(CacheWarning, match="(?s)100 of 101 rows.*line 7: [^\n]*\n  and 95 more$"):
        assert read("M,K,N\n8,64,32\n" + "0,1,1\n" * 100) == [Shape(8, 64, 32)]


def test_too_many_shapes_cost_the_file(read, monkeypatch):
    monkeypatch.setattr(grids, "MAX_SHAPES", 1)
    with pytest.raises(FileError, match=r"line 3: .* the limit"):
        read("M,K,N\n8,64,32\n9,64,32\n")


@pytest.mark.parametrize("heading", ["outDtype", "Out Dtype", "out_dtype", "OUT-DTYPE"])
def test_the_outputs_dtype_in_any_spelling(tmp_path, heading):
    path = tmp_path / "shapes.csv"
    path.write_text(f"M,K,N,dtype,{heading},Variant\n1,64,32,BF16,FP32,Bias\n")
    assert read_shapes(path) == [Shape(1, 64, 32, "bfloat16", "float32", "bias")]
