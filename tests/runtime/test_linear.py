"""What `quantize` and a linear layer launch, and with which addresses."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import lttune
from lttune.core.layer import Epilogue, Prologue, Weight
from lttune.runtime.linear import linear as run_linear
from lttune.runtime.linear import linear_by_key
from tests.dry_gpu import LENT_AT


@pytest.fixture
def linear(dry, torch, int8):
    def run(x, n=96, bias=None, scale=None, zero_point=None, w_sums=None, per_tensor=False):
        dry.launches.clear()
        k = x.shape[-1]
        w = int8(n, k + -k % 16)[:, :k]
        weight = Weight(w, torch.ones(n), w_sums, scale, zero_point, per_tensor)
        return run_linear(dry.kind, x, weight, Prologue(), Epilogue(bias))

    return run


def test_a_layer_quantises_into_padded_scratch_and_multiplies_that(dry, torch, linear):
    x, bias = torch.ones(2, 5, 1001, dtype=torch.float16), torch.ones(96)
    y = linear(x, bias=bias)
    first, second = (launch.fields for launch in dry.launches)
    assert (y.shape, y.dtype, y.is_contiguous()) == ((2, 5, 96), torch.float16, True)
    assert (first["x"], first["m"], first["values_stride"]) == (x.data_ptr(), 10, 1008)
    assert (second["x"], second["x_stride"]) == (first["values"], 1008)
    assert (second["x_scale.data"], second["x_scale.stride"]) == (first["scales"], 1)
    assert (second["out"], second["bias.data"]) == (y.data_ptr(), bias.data_ptr())
    assert first["scales"] >= first["values"] + 10 * 1008
    assert not dry.lent


def test_only_small_calls_of_one_thread_on_the_default_stream_share_scratch(dry, torch, linear):
    def scratch(m=3, stream=0):
        dry.stream = stream
        linear(torch.empty(m, 4096))
        return dry.launches[0].fields["values"]

    with ThreadPoolExecutor() as pool:
        kept, of_another_thread = scratch(), pool.submit(scratch).result()
    assert scratch(2000) == kept != of_another_thread
    assert scratch(2100) == scratch(stream=7) == LENT_AT != kept
    assert (dry.launches[1].stream, dry.lent) == (7, [])


def test_a_repeated_large_call_runs_on_the_scratch_that_it_is_lent_this_time(dry, torch, int8):
    x, out, lent = torch.empty(2100, 4096), torch.empty(2100, 96), [2**40, 2**41, 2**40]
    turns, released, weight = iter(lent), [], Weight(int8(96, 4096), torch.ones(96))
    memory = {"empty": lambda *_: out, "scratch": lambda *_: next(turns)}
    kind = replace(dry.kind, **memory, release=released.append)
    for _ in lent:
        run_linear(kind, x, weight, Prologue(), Epilogue())
    assert [launch.fields["values"] for launch in dry.launches[::2]] == released == lent


def test_a_repeated_call_launches_what_a_new_one_does(dry, torch, int8):
    out, weight = torch.empty(40, 96), Weight(int8(96, 64), torch.ones(96))
    kind, xs = replace(dry.kind, empty=lambda *_: out), torch.ones(2, 40, 64).unbind()
    run_linear(
        dry.kind, xs[0], weight, Prologue(), Epilogue()
    )  # This allocates the scratch memory.
    dry.launches.clear()
    for x in *xs, *xs:
        run_linear(kind, x, weight, Prologue(), Epilogue())
    assert dry.launches[:4] == dry.launches[4:]
    assert [launch.fields["x"] for launch in dry.launches[4::2]] == [x.data_ptr() for x in xs]


def test_a_static_asymmetric_layer(dry, torch, linear):
    scale, zero_point, w_sums = torch.ones(1), torch.ones(1).int(), torch.ones(96).int()
    linear(torch.ones(1, 64), scale=scale, zero_point=zero_point, w_sums=w_sums)
    first, second = (launch.fields for launch in dry.launches)
    assert (first["x_scale.data"], first["x_scale.stride"]) == (scale.data_ptr(), 0)
    assert first["x_zero_point.data"] == zero_point.data_ptr()
    assert (second["x_zero_point.data"], second["w_sums.data"]) == (
        first["zero_points"],
        w_sums.data_ptr(),
    )
    with pytest.raises(lttune.Error, match="x_zero_point must be given"):
        linear(torch.ones(1, 64), scale=scale, w_sums=w_sums)


def test_a_norm_a_rotation_and_a_gate_reach_their_kernels(dry, torch, int8):
    x, norm_weight = torch.ones(3, 2048), torch.ones(2048)
    weight = Weight(int8(96, 2048), torch.ones(96), rotation=1024)
    parts = weight, Prologue(norm_weight, 0.5, True, keeps_norm=True), Epilogue(gate="silu")
    y, normed = run_linear(dry.kind, x, *parts)
    assert (y.shape, normed.shape) == ((3, 48), (3, 2048))
    first, second = dry.launches
    given = [first.fields[name] for name in ("norm_weight", "normed", "norm_eps")]
    assert given == [norm_weight.data_ptr(), normed.data_ptr(), 0.5]
    assert {("ROTATION", 1024), ("NORM_ADDS_ONE", 1), ("KEEPS_NORM", 1)} <= {*first.build.macros}
    assert (first.threads, dict(second.build.macros)["GATE"]) == (64, "silu")


def test_one_range_for_the_tensor_takes_a_first_pass(dry, torch, linear):
    linear(torch.ones(300, 64), per_tensor=True)
    assert [(launch.name, launch.blocks) for launch in dry.launches[:2]] == [
        ("find_ranges", 256),
        ("quantize", 300),
    ]


@pytest.mark.parametrize(
    ("view", "stride"),
    [
        (lambda x: x[:, :, :64], 128),
        (lambda x: x[:, -1:], 6 * 128),
        (lambda x: x[:, :3], None),
        (lambda x: x.transpose(0, 1), None),
        (lambda x: x[..., ::2], None),
    ],
)
def test_x_is_copied_only_if_its_rows_are_uneven(dry, torch, linear, view, stride):
    x = view(torch.ones(4, 6, 128))
    assert linear(x).shape == (*x.shape[:-1], 96)
    first = dry.launches[0].fields
    assert (first["x"] == x.data_ptr(), first["x_stride"]) == (bool(stride), stride or x.shape[-1])


def test_no_tokens_launch_nothing(dry, torch, linear):
    assert (linear(torch.ones(3, 0, 64)).shape, dry.launches) == ((3, 0, 96), [])


def test_quantize_pads_only_if_asked(dry, torch):
    x = torch.ones(3, 1001)
    assert lttune.quantize(x)[0].is_contiguous()
    values, scales, zero_points = lttune.quantize(x, pad=True, x_scale=0.5, x_zero_point=-1)
    assert (values.shape, values.stride(), zero_points.dtype) == ((3, 1001), (1008, 1), torch.int32)
    fields = dry.launches[-1].fields
    assert (fields["scales"], fields["zero_points"]) == (scales.data_ptr(), zero_points.data_ptr())
    assert (fields["x_scale.data"], fields["x_zero_point.data"]) == (0x3F000000, 2**32 - 1)


@pytest.mark.parametrize("offset", [0, 1])
def test_the_usual_quantize_launches_what_the_general_path_does(dry, torch, offset):
    x = torch.ones(3, 80)[:, offset : offset + 64]
    for pad in False, True:  # These rows need no padding.
        values, scales = lttune.quantize(x, pad=pad)
        fields = dry.launches[-1].fields
        made = [fields.pop(name) for name in ("values", "scales")]
        assert made == [values.data_ptr(), scales.data_ptr()]
    assert dry.launches[0] == dry.launches[1]
    assert [part.shape for part in lttune.quantize(x[:0])] == [(0, 64), (0,)]
    assert len(dry.launches) == 2


@pytest.mark.parametrize(
    ("view", "stride"),
    [(lambda r: r[:, :, :64], 128), (lambda r: r[:, :, 1:65], 128), (lambda r: r[..., ::2], None)],
)
def test_a_residual_has_strides_of_its_own(dry, torch, int8, view, stride):
    x, residual = torch.ones(2, 3, 64), view(torch.ones(2, 3, 128))
    weight, prologue = Weight(int8(96, 64), torch.ones(96)), Prologue(x[0, 0], residual=residual)
    y, sums = run_linear(dry.kind, x, weight, prologue._replace(constant_weights=True), Epilogue())
    assert (y.shape, sums.shape) == ((2, 3, 96), x.shape)
    first, macros = dry.launches[0].fields, dict(dry.launches[0].build.macros)
    assert (first["sums"], first["constant_weights"]) == (sums.data_ptr(), 1)
    assert (first["residual"] == residual.data_ptr()) == bool(stride)
    assert first["residual_stride"] == (stride or 64)
    assert first["residual"] % (4 * macros["WIDTH"]) == 0
    with pytest.raises(lttune.Error, match=r"residual must be \[1, 3, 64\]"):
        run_linear(dry.kind, x[:1], weight, prologue, Epilogue())
    with pytest.raises(lttune.Error, match="a residual needs a norm"):
        run_linear(dry.kind, x, weight, Prologue(residual=x), Epilogue())


def test_a_call_by_key_launches_what_a_described_one_does(dry, torch, int8, monkeypatch, tmp_path):
    def launched(run, *arguments):
        dry.launches.clear()
        y, sums = run(dry.kind, *arguments)
        first, second = dry.launches
        assert (first.fields.pop("sums"), second.fields.pop("out")) == (
            sums.data_ptr(),
            y.data_ptr(),
        )
        return first, second, y.shape

    for offset in 0, 0, 1, 8:
        x, residual = torch.ones(2, 3, 272, dtype=torch.float16)[..., offset : offset + 256]
        weight, bias = Weight(int8(96, 256), torch.ones(96)), torch.ones(96)
        parts = weight, Prologue(x[0].clone(), 0.5, residual=residual), Epilogue(bias)
        values = sum(parts, ())
        assert launched(linear_by_key, "key", x, "", values) == launched(run_linear, x, *parts)
    monkeypatch.setenv("LTTUNE_CACHE", str(tmp_path / "absent.csv"))
    with pytest.raises(lttune.Error, match=r"absent\.csv"):
        linear_by_key(dry.kind, "key", x, "", values)


def test_a_layer_norm_has_a_weight_and_a_bias_for_each_sample(dry, torch, int8):
    x, (shift, scale) = torch.ones(3, 5, 64), torch.ones(3, 1, 128).chunk(2, -1)
    weight = Weight(int8(96, 64), torch.ones(96))
    first = Prologue(scale, 0.5, True, norm_centers=True, norm_bias=shift[0, 0])
    assert run_linear(dry.kind, x, weight, first, Epilogue(activation="gelu")).shape == (3, 5, 96)
    quantize, gemm = dry.launches
    names = "norm_weight", "norm_weight_stride", "norm_bias", "norm_bias_stride", "sample_tokens"
    assert [quantize.fields[n] for n in names] == [scale.data_ptr(), 128, shift.data_ptr(), 0, 5]
    assert {("CENTERS", 1), ("NORM_BIAS", 1)} <= {*quantize.build.macros}
    assert {("ACTIVATION", "gelu"), ("GATE", "none")} <= {*gemm.build.macros}
    with pytest.raises(lttune.Error, match=r"norm_weight must be \[2, 1, 64\]"):
        run_linear(dry.kind, x[:2], weight, first, Epilogue())
    with pytest.raises(lttune.Error, match="only a LayerNorm has a bias"):
        run_linear(dry.kind, x, weight, first._replace(norm_centers=False), Epilogue())


def test_a_sibling_multiplies_what_the_first_has_quantised(dry, torch, int8):
    x, weight = torch.ones(2, 3, 1001), Weight(int8(96, 1008)[:, :1001], torch.ones(96))
    _, kept = run_linear(dry.kind, x, weight, Prologue(keeps_quantized=True), Epilogue())
    run_linear(dry.kind, x, weight, Prologue(quantized=kept), Epilogue())
    quantize, *gemms = (launch.fields for launch in dry.launches)
    assert [(g["x"], g["x_scale.data"]) for g in gemms] == 2 * [
        (kept.data_ptr(), quantize["scales"])
    ]
    assert quantize["values"] == kept.data_ptr()
    assert quantize["scales"] + 8 * 6 == kept.data_ptr() + kept.numel()
    with pytest.raises(lttune.Error, match="quantized must be"):
        run_linear(dry.kind, x[:1], weight, Prologue(quantized=kept), Epilogue())


def test_a_new_m_leaves_few_objects_for_the_garbage_collector(dry, torch, int8):
    """Their growth is what sets off a full collection."""
    weight, x = Weight(int8(4096, 512), torch.ones(4096)), torch.zeros(1400, 512)

    def tracked_after(ms):
        for m in ms:
            run_linear(dry.kind, x[:m], weight, Prologue(), Epilogue())
        dry.launches.clear()
        gc.collect()
        return len(gc.get_objects())

    before = tracked_after(range(1100, 1400, 20))
    assert tracked_after(range(1101, 1400, 2)) - before <= 5 * 150
