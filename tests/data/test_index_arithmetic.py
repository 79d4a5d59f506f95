"""The compiled helpers against their NumPy reference implementation, and the arithmetic around them."""

import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.data import numpy_helpers
from megatron.data.opening import split_ranges
from megatron.data.order import permute
from megatron.data.sources import normalise
from megatron.data.streams import Blend
from megatron.messages import UserError
from tests.support.sample_data import make_splits, numbered_dataset, whole_items

few = settings(max_examples=40)
weight_lists = st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any).map(normalise)


@pytest.fixture(scope="module")
def compiled():
    return pytest.importorskip("megatron.data.helpers", reason="the C++ extension is not built")


@few
@given(st.lists(st.integers(0, 2**31 - 1) | st.integers(0, 30), min_size=1, max_size=20), st.integers(1, 40), st.data())
def test_compiled_sample_indexes_equal_numpys(compiled, sizes, capacity, data):
    documents = np.array(data.draw(st.lists(st.integers(0, len(sizes) - 1), max_size=40)), np.int32)
    unaligned = np.frombuffer(b"\0" + np.array(sizes, np.int32).tobytes(), np.int32, offset=1)
    expected = numpy_helpers.stream_offsets(unaligned, documents)
    assert compiled.stream_offsets(unaligned, documents).tolist() == expected.tolist()
    assert expected[-1] == sum(sizes[document] for document in documents)
    arguments = (unaligned, documents, capacity, data.draw(st.integers(0, 50)))
    np.testing.assert_equal(compiled.pack_rows(*arguments), numpy_helpers.pack_rows(*arguments))


@few
@given(weight_lists, st.sampled_from([0, 1, 1000, 2**33]))
def test_compiled_blend_equals_numpys(compiled, weights, start):
    arguments = (np.array(weights), (np.array(weights) * start).astype(np.int64), start, 60)
    np.testing.assert_equal(compiled.blend_draws(*arguments), numpy_helpers.blend_draws(*arguments))


@pytest.mark.parametrize(("sizes", "document"), [([3, -1], 1), ([3], 1), ([3], -1), ([], 0), ([3], 2**31 - 1)])
def test_a_corrupt_index_is_an_error_in_both(compiled, sizes, document):
    arguments = (np.array(sizes, np.int32), np.array([document], np.int32))
    for helpers in (compiled, numpy_helpers):
        with pytest.raises(ValueError, match="document"):
            helpers.stream_offsets(*arguments)
        with pytest.raises(ValueError, match="document"):
            helpers.pack_rows(*arguments, 9, 0)


@pytest.mark.parametrize("pack_impl", ["packed", "pack_until_overflow"])
def test_numpy_is_the_fallback_with_a_notice(compiled, pack_impl, tmp_path, monkeypatch, capsys):
    paths = [numbered_dataset(tmp_path / name, [3, 9, 4, 20, 2], first) for name, first in (("a", 1), ("b", 100))]
    keys = {"train_data_paths": paths, "train_iters": 9, "pack_impl": pack_impl}
    expected = whole_items(make_splits(**keys).train, range(80))
    assert numpy_helpers.index_helpers() is compiled
    monkeypatch.setitem(sys.modules, compiled.__name__, None)
    numpy_helpers.index_helpers.cache_clear()
    try:
        np.testing.assert_array_equal(whole_items(make_splits(**keys).train, range(80)), expected)
    finally:
        numpy_helpers.index_helpers.cache_clear()
    assert capsys.readouterr().err.count("numpy stands in") == 1


@few
@given(st.integers(1, 150), st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(length, key):
    assert sorted(permute(index, length, key) for index in range(length)) == list(range(length))


def test_permute_keeps_no_trace_of_the_order():
    places = np.array([permute(index, 3000, 7) for index in range(3000)])
    assert abs(np.corrcoef(places, np.arange(3000))[0, 1]) < 0.06
    assert abs(np.corrcoef(places[1:], places[:-1])[0, 1]) < 0.06


@few
@given(weight_lists, st.sampled_from([None, 1, 7, 50]), st.lists(st.integers(0, 119), max_size=8))
def test_a_blend_gives_each_source_its_samples_in_turn_however_it_is_read(weights, period, jumps):
    blend = Blend(weights, period)
    draws = [blend.draw(number) for number in range(120)]
    for member, weight in enumerate(weights):
        numbers = [number for source, number in draws if source == member]
        assert numbers == list(range(len(numbers)))
        assert weight or not numbers
        assert period or abs(len(numbers) - 120 * weight) < 2
    blend = Blend(weights, period)
    for jump in jumps:
        assert blend.draw(jump) == draws[jump]
        assert blend.used(jump) == [sum(s == member for s, _ in draws[:jump]) for member in range(len(weights))]


@few
@given(st.integers(0, 10**10), st.lists(st.integers(0, 1000), min_size=1, max_size=3).filter(any))
def test_split_ranges_deal_out_every_document_once(count, shares):
    train, valid, test = split_ranges(count, "/".join(map(str, shares))).values()
    assert (train.start, train.stop, valid.stop, test.stop) == (0, valid.start, test.start, count)
    for documents, share in zip((train, valid, test), [*shares, 0, 0], strict=False):
        assert abs(documents.stop - documents.start - count * share / sum(shares)) <= 2


@pytest.mark.parametrize("split", ["", "0,0", "1,2,3,4", "-1,2", "nan", "1,nan", "inf,1", "most"])
def test_an_invalid_split_is_refused(split):
    with pytest.raises(UserError, match="split is"):
        split_ranges(10, split)
