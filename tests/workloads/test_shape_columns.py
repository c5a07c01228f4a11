import pytest

from lttune.core.dtypes import FP8
from lttune.core.problem import Shape
from lttune.errors import CacheWarning, FileError

LAYERS = "layer,M,K,N\nqkv,32,4096,6144\ndown,32,14336,4096\n"
SHAPES = [Shape(32, 4096, 6144), Shape(32, 14336, 4096)]


@pytest.mark.parametrize(
    ("headings", "cells", "form"),
    [
        (
            "bias,dtype,outdtype",
            "True,torch.bfloat16,torch.bfloat16",
            ("bfloat16",) * 2 + ("bias",),
        ),
        ("bias,dtype,outdtype", "False,torch.bfloat16,torch.float32", ("bfloat16", "float32")),
        ("Has Bias,Data Type", "YES,fp16", ("float16", "", "bias")),
        ("bias,dtype,variant", "1,fp8,row_scales", (FP8, "", "row_scales_bias")),
        ("bias,dtype,variant", "1,bf16,experts8", ("bfloat16", "", "experts8")),
        ("bias,out_dtype", "true,bf16", ("int8",)),
        ("B,q_dtype_w", "1,torch.float8_e4m3fn", (FP8,)),
        ("batch_count,a_dtype,b_dtype,output_dtype", ",fp8,float8_e4m3fn,fp16", (FP8, "float16")),
    ],
)
def test_a_column_that_changes_the_problem_is_read(read, headings, cells, form):
    assert read(f"M,N,K,{headings}\n8,32,64,{cells}\n") == [Shape(8, 64, 32, *form)]


@pytest.mark.parametrize(
    ("headings", "cells", "cause"),
    [
        ("B", "16", "a batch of 16 GEMMs"),
        ("bias", "maybe", "bias is 'maybe'"),
        ("dtype,q_dtype_w", "bf16,int8", "inputs are bfloat16 and int8"),
        ("bias,dtype,variant", "1,bf16,relu", "variant must be"),
    ],
)
def test_a_row_is_never_tuned_as_another_problem(read, headings, cells, cause):
    with pytest.warns(CacheWarning, match=f"line 2: .*{cause}"):
        assert read(f"M,K,N,{headings}\n1,16,48,{cells}\n8,64,32\n") == [Shape(8, 64, 32)]


@pytest.mark.parametrize("heading", ["trans_a", "lda", "scaleAB", "batch size", "Precision", "G"])
def test_a_column_that_may_change_the_problem_is_named(read, heading):
    with pytest.warns(CacheWarning, match=f"are not read: {heading}\\."):
        assert read(f"layer,M,K,N,{heading},us\nup,8,64,32,2,9.1\n") == [Shape(8, 64, 32)]


def test_without_m_a_batch_may_be_m(read):
    with pytest.warns(CacheWarning, match="are not read: B"):
        assert read("B,K,N\n16,64,32\n", [2]) == [Shape(2, 64, 32)]


def test_another_output_of_int8_is_left_to_the_flag(read):
    with pytest.warns(CacheWarning, match="output float16.*--out-dtype"):
        assert read("M,K,N,outDtype\n8,64,32,fp16\n") == [Shape(8, 64, 32)]


@pytest.mark.parametrize(
    "row", ["Total,64,18432,10240", "GRAND TOTAL,,18432,", "Subtotal:,1,2,3", ",Totals,18432,10240"]
)
def test_a_total_is_no_shape(read, row):
    assert read(f"{LAYERS}{row}\n") == SHAPES
    with pytest.raises(FileError, match="a header but no shapes"):
        read(f"layer,M,K,N\n{row}\n")


@pytest.mark.parametrize("label", ["", "Summe"])
def test_a_last_row_that_only_adds_up_is_kept_with_a_warning(read, label):
    with pytest.warns(CacheWarning, match="the sums of those above"):
        assert read(f"{LAYERS}{label},64,18432,10240\n") == [*SHAPES, Shape(64, 18432, 10240)]


@pytest.mark.parametrize(
    ("headings", "cells", "form"),
    [
        ("A,B,C,batch_count", "s8:row,s8:column,s32:column,1", ("int8",)),
        ("A,B,C", "f16:row,f16:column,f32:column", ("float16", "float32")),
        ("A,B,C,D", "bf16:row,bf16:column,f32:row,bf16:row", ("bfloat16", "bfloat16")),
        ("A,B,C,D", "fe4m3:row,fe4m3:column,void:column,f16:column", (FP8, "float16")),
        ("A,B,C", "e4m3:row,e4m3:column,void:column", (FP8,)),
        ("a,b", "torch.bfloat16,BF16", ("bfloat16",)),
        ("B", "fp16", ("float16",)),
        ("A,C,D", "first,3,a4", ("int8",)),
    ],
)
def test_lettered_columns_may_be_the_operands(read, headings, cells, form):
    assert read(f"m,n,k,{headings}\n8,32,64,{cells}\n") == [Shape(8, 64, 32, *form)]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ("s4:row,s4:column,1", "not 's4'"),
        ("f32:row,f32:column,1", "not 'float32'"),
        ("cf32:row,cf32:column,1", "not 'cf32'"),
        ("f16:row,s8:column,1", "inputs are float16 and int8"),
        ("s8:row,s8:column,4", "a batch of 4"),
    ],
)
def test_operands_that_cannot_be_tuned_are_not_taken_for_int8(read, cells, cause):
    with pytest.raises(FileError, match=cause):
        read(f"m,n,k,A,B,batch_count\n8,32,64,{cells}\n")


@pytest.mark.parametrize(
    ("headings", "cells", "named"),
    [
        ("A,B", "512,2048", "B"),
        ("B,batch", "2048,1", "B"),
        ("B", "64x32", "B"),
        ("A,B", "s8:column,s8:column", "the layout of A"),
    ],
)
def test_a_lettered_column_that_is_not_understood_is_named(read, headings, cells, named):
    with pytest.warns(CacheWarning, match=f"are not read: {named}\\."):
        assert read(f"M,K,N,{headings}\n8,64,32,{cells}\n") == [Shape(8, 64, 32)]
