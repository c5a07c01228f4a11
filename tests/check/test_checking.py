import copy
import json
from dataclasses import replace

import pytest
import torch
from click.testing import CliRunner

from lttune.check.batches import batches_of, tokenized
from lttune.check.checking import check
from lttune.check.findings import FLOAT, FP8_BLOCKS, FP8_ROWS, INT8, Timing
from lttune.check.loading import open_model
from lttune.check.screen import screen
from lttune.check.text import BUILT_IN, MAX_CHARS
from lttune.cli import main
from lttune.torch import convert, save
from tests.check.models import VOCABULARY, WORDS, saved, tokenizer
from tests.torch.models import tiny

CPU, TOKENS = torch.device("cpu"), 96


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def model_of(family="LlamaForCausalLM", **changes):
    return tiny(family, **{"vocab_size": len(VOCABULARY)} | changes)


def batches(folder, most=TOKENS):
    subject = open_model(folder)
    return batches_of(
        subject, tokenized(subject, BUILT_IN.read_text(), "", most), subject.load(), CPU
    )


def run(*arguments, status=0):
    result = CliRunner().invoke(main, ["check", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(model_of(), tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("LlamaForCausalLM", {}),
        ("LlamaForCausalLM", {"rotate": False, "skip": ["layers.0.mlp", "o_proj"]}),
        ("BertForMaskedLM", {}),
        ("Gemma2ForCausalLM", {}),
        ("GPT2LMHeadModel", {}),
        ("MambaForCausalLM", {}),
        ("MixtralForCausalLM", {}),
    ],
)
def test_int8_is_what_convert_makes_of_the_whole_model(tmp_path, family, options):
    stored = model_of(family).to(torch.bfloat16 if "Llama" in family else torch.float32)
    found = check(folder := saved(stored, tmp_path), most_tokens=TOKENS, **options)
    model = type(stored).from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    (batch,), converted = batches(folder), convert(copy.deepcopy(model), **options)
    answers = batch.answers[is_judged := batch.answers >= 0]
    p, q = (m(batch.inputs).logits[is_judged].double().log_softmax(-1) for m in (model, converted))
    kl = torch.nn.functional.kl_div(q, p, reduction="batchmean", log_target=True)
    assert found.accuracy[INT8].kl == pytest.approx(float(kl), rel=0.02)
    for name, predicted in (FLOAT, p), (INT8, q):
        loss = torch.nn.functional.nll_loss(predicted, answers)
        assert found.accuracy[name].perplexity == pytest.approx(float(loss.exp()), rel=1e-4)
        same = (predicted.argmax(-1) == p.argmax(-1)).double().mean()
        assert found.accuracy[name].same_top_token == pytest.approx(float(same))
    assert all(kl < found.accuracy[name].kl < 100 * kl for name in (FP8_BLOCKS, FP8_ROWS))
    assert sum(cost.share for cost in found.costs) == pytest.approx(1)


def test_a_causal_model_is_judged_on_each_next_token(llama):
    (batch,) = batches(llama)
    words = [VOCABULARY[word] for word in BUILT_IN.read_text().split()[:TOKENS]]
    assert batch.inputs.tolist() == [[1, *words]]
    assert batch.answers.tolist() == [[*words, -1]]


def test_a_masked_model_is_judged_where_words_are_hidden_and_within_its_positions(tmp_path):
    found = batches(saved(model_of("BertForMaskedLM", max_position_embeddings=40), tmp_path))
    for batch in found:
        assert torch.equal(batch.inputs == VOCABULARY["<mask>"], batch.answers >= 0)
        assert batch.inputs[:, [0, -1]].tolist() == [[1, 2]] * 6
        assert batch.inputs.shape[1] <= 40
    words = BUILT_IN.read_text().split()
    assert found[0].answers[0, 2] == VOCABULARY[words[1]]


def test_the_layer_with_an_outlier_is_named_and_skipping_it_helps(tmp_path):
    model = model_of()
    mlp = model.model.layers[1].mlp
    mlp.up_proj.weight[5] *= 2**12
    mlp.down_proj.weight[:, 5] /= 2**12
    # This one's output is ruined too, but is too small to matter.
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight[5] *= 2**16
    attention.o_proj.weight[:, [5, 21]] /= 2**16
    attention.o_proj.weight /= 2**10
    folder = saved(model, tmp_path)
    before = check(folder, most_tokens=TOKENS, rotate=False)
    assert before.costs[0].layer == "model.layers.1.mlp.down_proj"
    after = check(folder, most_tokens=TOKENS, rotate=False, skip=before.suggested_skip)
    assert after.accuracy[INT8].kl < before.accuracy[INT8].kl / 10
    assert after.int8_layers == before.int8_layers - 3
    assert after.suggested_skip[:3] == before.suggested_skip


def test_layers_that_convert_cannot_replace_are_named(tmp_path):
    folder = saved(model_of("Llama4ForCausalLM", num_local_experts=16), tmp_path)
    found = check(folder, most_tokens=TOKENS)
    assert "cannot replace Llama4TextExperts" in found.notes[-1]


def test_the_screen_has_a_row_of_times_for_each_m(llama):
    speed = [Timing(1, 3000, 2400, 2000), Timing(2048, 30000, None, 20000)]
    shown = screen(replace(check(llama, most_tokens=TOKENS), gpu="A GPU", speed=speed))
    rows = [line.split() for line in shown.splitlines()]
    assert ["1", "3,000", "2,400", "2,000", "1.50x", "1.20x"] in rows
    assert ["2048", "30,000", "-", "20,000", "1.50x", "-"] in rows


def test_the_screen_and_the_json_say_the_same(llama):
    found = json.loads(run(llama, "--tokens", TOKENS, "--json").stdout)
    shown = run(llama, "--tokens", TOKENS).stdout
    assert (found["tokens"], found["int8_layers"], found["speed"]) == (TOKENS, 14, [])
    assert f"{found['accuracy']['int8']['perplexity']:.2f}" in shown
    assert f"skip={json.dumps(found['suggested_skip'])}" in shown
    assert "no GPU" in shown and len(shown.splitlines()) <= 17


def test_a_text_from_windows_reads_the_same(llama, tmp_path):
    (plain := tmp_path / "plain").write_text("\n".join(WORDS[:70]))
    (windows := tmp_path / "windows").write_text("\r\n".join(WORDS[:70]), encoding="utf-8-sig")
    first, second = check(llama, plain), check(llama, windows)
    assert (first.tokens, first.accuracy) == (70, second.accuracy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: b" \n", "is empty"),
        (lambda: b"The ferry left", "64 tokens or more, not 3"),
        (lambda: b"a " * MAX_CHARS, "give a sample"),
        (lambda: "café".encode("cp1252"), "not UTF-8"),
        (lambda: "ferry".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_a_bad_text_is_refused(llama, tmp_path, make, message):
    (path := tmp_path / "text").write_bytes(make())
    assert message in run(llama, "--text", path, status=1).stderr


def without(*patterns):
    def make(folder):
        saved(model_of("GPT2LMHeadModel"), folder)
        for pattern in patterns:
            for path in folder.glob(pattern):
                path.unlink()

    return make


def quantised(folder):
    save(convert(model_of()), folder)
    tokenizer().save_pretrained(folder)


def headless(folder):
    model = model_of()
    weights = {name: w for name, w in model.state_dict().items() if "lm_head" not in name}
    model.save_pretrained(folder, state_dict=weights)
    tokenizer().save_pretrained(folder)


def damaged(folder):
    saved(model_of(), folder)
    (folder / "model.safetensors").write_bytes(b"version https")


def with_nan(folder):
    (model := model_of()).model.norm.weight[0] = torch.nan
    saved(model, folder)


@pytest.mark.parametrize(
    ("make", "status", "message"),
    [
        (without("*"), 1, "no folder with a config.json"),
        (without("tokenizer*"), 1, "tokenizer.save_pretrained"),
        (without("*.safetensors"), 1, "cannot load the weights"),
        (damaged, 1, "cannot load the weights"),
        (headless, 1, "such as lm_head.weight"),
        (quantised, 2, "quantised already"),
        (with_nan, 2, "the float model itself gives NaN"),
        (lambda to: saved(tiny(), to), 1, "the model knows only 99"),
        (lambda to: saved(tiny("BartForConditionalGeneration"), to), 2, "only causal and masked"),
        (lambda to: saved(tiny("DistilBertForSequenceClassification"), to), 2, "only causal and"),
    ],
)
def test_a_model_that_cannot_be_checked_is_refused(tmp_path, make, status, message):
    make(tmp_path)
    assert message in run(tmp_path, status=status).stderr


def test_skipping_everything_is_refused(llama):
    assert "no layer" in run(llama, "--skip", "layers", status=2).stderr


def test_a_missing_extra_is_named(llama, monkeypatch):
    monkeypatch.setattr("lttune.workloads.models.sources.find_spec", lambda _: None)
    assert "lttune[transformers]" in run(llama, status=1).stderr
