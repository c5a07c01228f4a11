"""The workspace that the library lends. On the dry GPU, this layer needs M KiB of it."""

import itertools

SPLIT, NEEDED = {"k": 64}, 16 * 2**10
SWAPPED, REFUSED = {"swapped": 1}, {"there was no memory to lend as its workspace": 1}


def test_the_callers_workspace_is_used_if_it_will_do(make_calls):
    offers = (0x9000, NEEDED), (0x9000, NEEDED - 1), (0x9010, 2 * NEEDED), (0, NEEDED), (0, 0)
    enough, *others = make_calls(
        *(SPLIT | {"workspace": a, "workspace_bytes": n} for a, n in offers)
    )
    assert (enough.workspace, enough.workspace_bytes) == (0x9000, NEEDED)
    assert {(o.tile, o.workspace, o.workspace_bytes) for o in others} == {(8, 2**40, NEEDED)}


def test_no_two_streams_graphs_or_contexts_share_a_buffer(make_calls):
    places = [
        {"gpu": {"capture": 1}},  # The very first call comes during a capture.
        {"gpu": {"capture": 1}, "stream": 0x80},
        {"gpu": {"capture": 2}},
        {"gpu": {"context": 2}},
        {"stream": 0x80},
        {"m": 100},
        {"gemm_ex": -1, "stream": 0xC0},
        {},
    ]
    outcomes = make_calls(*(SPLIT | place for place in places * 2))
    assert all(outcome.counts == SWAPPED for outcome in outcomes)
    buffers = [(outcome.workspace, outcome.workspace_bytes) for outcome in outcomes]
    assert buffers[: len(places)] == buffers[len(places) :]
    for (start, size), (next_start, _) in itertools.pairwise(sorted(buffers[: len(places)])):
        assert start + size <= next_start


def test_threads_on_one_stream_take_turns(make_calls):
    (outcome,) = make_calls(SPLIT | {"threads": 8, "times": 400})
    assert (outcome.counts, outcome.launches, outcome.collisions) == ({"swapped": 400}, 400, 0)


def test_without_memory_or_past_the_limit_a_call_runs_as_it_came(make_calls):
    quarters = [SPLIT | {"m": 2**16, "stream": stream} for stream in range(8, 13)]
    outcomes = make_calls(SPLIT | {"gpu": {"is_full": 1}}, *quarters)
    assert [outcome.counts for outcome in outcomes] == [REFUSED, *[SWAPPED] * 4, REFUSED]
    for outcome in outcomes[0], outcomes[-1]:
        assert (outcome.statuses, outcome.tile, outcome.workspace) == ([0], 0, 0)


def test_the_calls_of_a_forked_child_count_even_if_it_is_killed(make_calls):
    outcomes = make_calls(*[SPLIT | {"in_killed_fork": True}] * 2)
    assert [outcome.counts for outcome in outcomes] == [{"swapped": 2}] * 2
