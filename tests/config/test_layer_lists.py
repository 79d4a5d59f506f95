"""A list of kinds means the same blocks however it is written."""

from hypothesis import given
from hypothesis import strategies as st

from megatron.config.schema.layers import shortest_pattern
from megatron.config.translation import listed_kinds

KINDS = st.lists(st.sampled_from("abc"), min_size=1, max_size=4)


@given(st.lists(st.tuples(KINDS, st.integers(1, 5)), min_size=1, max_size=4))
def test_groups_with_repeats_are_written_out(groups):
    expected = [kind for kinds, repeats in groups for kind in kinds * repeats]
    assert listed_kinds([list(group) for group in groups]) == listed_kinds(expected) == expected


@given(KINDS, st.integers(1, 6))
def test_the_shortest_pattern_repeats_to_the_whole(kinds, repeats):
    pattern = shortest_pattern(kinds * repeats)
    assert pattern * (len(kinds) * repeats // len(pattern)) == kinds * repeats
    assert len(pattern) <= len(kinds)


def test_a_huge_repeat_is_not_written_out():
    assert len(listed_kinds([[[["a"], 10**9], 10**9]])) < 20_000
