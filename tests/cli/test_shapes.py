import json
from pathlib import Path

import pytest

from tests.workloads.models.test_models import TINY


def test_a_grid_as_csv(run):
    result = run("shapes --m 1,4:8:4 --k 64 --n 32 --dtype INT8")
    assert result.stdout == "M,K,N,dtype\n1,64,32,int8\n4,64,32,int8\n8,64,32,int8\n"
    assert result.stderr == ""


def test_a_split_model_with_its_head(run):
    rows = run("shapes --model llama-3.1-8b --tp 2 --lm-head --m 1").stdout.split()[1:]
    layers = "4096,3072", "2048,4096", "4096,14336", "7168,4096", "4096,64128"
    assert rows == [f"1,{layer},int8" for layer in layers]


def test_separate_keeps_siblings_apart(run):
    rows = run("shapes --model llama-3.1-8b --separate --m 1").stdout.split()[1:]
    layers = "4096,4096", "4096,1024", "4096,14336", "14336,4096"
    assert rows == [f"1,{layer},int8" for layer in layers]


def test_the_output_is_a_shapes_file(run):
    printed = run("shapes --model qwen2-7b").stdout
    Path("shapes.csv").write_text(printed)
    assert run("shapes --shapes shapes.csv").stdout == printed


@pytest.mark.parametrize(
    ("flags", "row"),
    [
        ("--dtype BF16", "1,64,32,bfloat16"),
        ("--dtype fp8 --bias --scales row", "1,64,32,float8_e4m3fn,,row_scales_bias"),
        ("--dtype fp64 --groups 27", "1,64,32,float64,,groups27"),
        ("--experts 128", "1,64,32,int8,,experts128"),
    ],
)
def test_the_flags_of_a_form_serve_grids_and_files_and_survive_a_file(run, flags, row):
    printed = run(f"shapes --m 1 --k 64 --n 32 {flags}").stdout
    assert printed.split()[1:] == [row]
    Path("printed.csv").write_text(printed)
    Path("plain.csv").write_text("M,K,N\n1,64,32\n")
    assert run("shapes --shapes printed.csv").stdout == printed
    assert run(f"shapes --shapes plain.csv {flags}").stdout == printed


def test_a_quantised_model_is_read_by_both_commands(run):
    def write(method):
        config = json.loads(TINY) | {"quantization_config": {"quant_method": method}}
        Path("config.json").write_text(json.dumps(config))

    write("fbgemm_fp8")
    assert "1,64,192,float8_e4m3fn,,row_scales\n" in run("shapes --model . --m 1").stdout
    assert "1,64,192,float8_e4m3fn\n" in run("shapes --model . --m 1 --scales tensor").stdout
    write("awq")
    for command in "shapes", "tune -o new.csv":
        assert "quantised as awq" in run(f"{command} --model .", status=1).stderr
    assert not Path("new.csv").exists()
