import pytest

from benchmarks.runtimes.from_fp8 import divergences
from lttune.check.checking import check
from lttune.check.findings import FP8_BLOCKS, INT8
from lttune.errors import FileError

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def checked(name, **options):
    try:
        return check(name, most_tokens=512, **options)
    except FileError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_int8_has_at_most_half_the_kl_of_fp8(name):
    found = checked(name).accuracy
    assert 0 < found[INT8].kl <= found[FP8_BLOCKS].kl / 2
    assert found[INT8].perplexity < 60


def test_an_fp8_checkpoint_is_no_further_from_its_original_in_int8():
    try:
        found = divergences(SMOL, 512)
    except FileError as error:
        pytest.skip(str(error))
    assert all(0 < in_int8 <= in_fp8 for in_fp8, in_int8 in found.values())
