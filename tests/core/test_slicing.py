import pytest

import lttune


def test_the_slices_of_paddles_softmax():
    slices = lttune.row_slices(2 * 16 * 8481, 8481)
    assert slices == [slice(0, 253211), slice(253211, 253211 + 18181)]


@pytest.mark.parametrize(
    ("rows", "elements", "lengths"), [(0, 5, []), (4, 5, [2, 2]), (5, 4, [2, 2, 1]), (3, 0, [3])]
)
def test_slices_are_whole_rows_within_the_limit(rows, elements, lengths):
    assert [len(range(rows)[s]) for s in lttune.row_slices(rows, elements, 10)] == lengths


@pytest.mark.parametrize(("rows", "elements"), [(1, 2**31), (-1, 4), (4, -1)])
def test_what_cannot_be_sliced_is_refused(rows, elements):
    with pytest.raises(lttune.Error, match=r"limit|negative"):
        lttune.row_slices(rows, elements)
