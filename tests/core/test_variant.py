import pytest

from lttune.core.variant import Variant


@pytest.mark.parametrize(
    ("text", "variant"),
    [
        ("", Variant()),
        ("constant_weights", Variant(constant_weights=True)),
        ("row_scales_bias", Variant(row_scales=True, bias=True)),
        ("groups27", Variant(groups=27)),
        ("experts1", Variant(experts=1)),
    ],
)
def test_the_text_of_a_file_and_the_type_agree(text, variant):
    assert (Variant.of(text), str(variant)) == (variant, text)


@pytest.mark.parametrize("text", ["bias_2e227ee14af41a65", "bias_row_scales", "groups", "groups0"])
def test_other_text_sets_no_field(text):
    assert Variant.of(text) == Variant()
