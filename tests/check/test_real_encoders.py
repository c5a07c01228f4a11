"""What the default `convert` costs models that are no language models. `-rP` shows the figures."""

import copy
import re
import shutil
import subprocess
import wave

import pytest
import torch
from torch.nn import functional

from lttune.check import fp8
from lttune.check.text import BUILT_IN
from lttune.torch import convert
from tests.torch.models import from_hub, int8_names, transformers

pytestmark = pytest.mark.slow
SENTENCES = [each for each in re.split(r"(?<=[.!?])\s+|\n", BUILT_IN.read_text()) if each.strip()]
WHISPER, WHISPER_HZ = "openai/whisper-tiny", 16_000


@torch.no_grad()
def test_minilm_keeps_the_direction_of_every_embedding():
    model, tokenizer = from_hub("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    tokens = tokenizer(SENTENCES, padding=True, return_tensors="pt")

    def embeddings():
        return (model(**tokens).last_hidden_state * tokens.attention_mask[..., None]).sum(1)

    expected = embeddings()
    assert len(int8_names(convert(model))) == 36
    cosines = functional.cosine_similarity(embeddings(), expected)
    print(f"{len(cosines)} sentences: worst {cosines.min():.5f}, mean {cosines.mean():.5f}")
    assert cosines.min() >= 0.999


def spoken(sentence, path):
    subprocess.run(["espeak-ng", "-s", "150", "-w", path, sentence], check=True)
    with wave.open(str(path)) as file:
        data, hz = bytearray(file.readframes(file.getnframes())), file.getframerate()
    spectrum = torch.fft.rfft(samples := torch.frombuffer(data, dtype=torch.int16) / 2**15)
    return (torch.fft.irfft(spectrum, len(samples) * WHISPER_HZ // hz) * WHISPER_HZ / hz).numpy()


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng, which speaks the text")
@torch.no_grad()
def test_whisper_has_at_most_half_the_kl_of_fp8(tmp_path):
    model, tokenizer = from_hub("WhisperForConditionalGeneration", WHISPER)
    sentences = [each for each in SENTENCES if 60 < len(each) < 250][:4]
    speech = [spoken(each, tmp_path / "speech.wav") for each in sentences]
    extract = transformers.AutoFeatureExtractor.from_pretrained(WHISPER)
    clips = extract(speech, sampling_rate=WHISPER_HZ, return_tensors="pt").input_features.split(1)
    options = {"language": "en", "return_dict_in_generate": True}
    heard = [model.generate(clip, **options).sequences for clip in clips]
    assert "left the island" in tokenizer.decode(heard[0][0])

    def predictions(model):
        """Of each token that the float model heard. The first four are its prompt."""
        pairs = zip(clips, heard, strict=True)
        logits = [model(clip, decoder_input_ids=ids).logits[0, 3:-1] for clip, ids in pairs]
        return torch.cat(logits).double().log_softmax(-1)

    def kl(model):
        return functional.kl_div(
            predictions(model), expected, reduction="batchmean", log_target=True
        )

    expected, int8, in_fp8 = predictions(model), convert(copy.deepcopy(model)), []
    for scales in fp8.BLOCK_SCALES, fp8.ROW_SCALES:
        for layer in map(model.get_submodule, int8_names(int8)):
            layer.forward = fp8.simulated(scales, layer)
        in_fp8.append(float(kl(model)))
    in_int8 = float(kl(int8))
    print(f"{len(expected)} tokens: int8 {in_int8:.4f}, fp8 by blocks and by rows {in_fp8}")
    assert 0 < in_int8 <= min(in_fp8) / 2
