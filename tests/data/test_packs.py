"""How a step's samples are packed."""

from hypothesis import given
from hypothesis import strategies as st

from mm.data.order import Sample
from mm.data.packs import Size, assign_packs


def size_of(shape):
    return Size(shape[0] * (shape[0] + 10), shape[0])


def samples_of(lengths):
    return [Sample(1, place, place, (length, 1, 1)) for place, length in enumerate(lengths)]


def lengths_in(packs):
    return [[sorted(sample.shape[0] for sample in pack) for pack in own] for own in packs]


@given(st.lists(st.integers(1, 40), min_size=4, max_size=40), st.integers(1, 4), st.integers(1, 99))
def test_each_sample_is_in_one_pack_that_is_within_the_limit(lengths, ranks, most):
    packs = assign_packs(samples := samples_of(lengths), ranks, most, size_of)
    assert sorted(sample for own in packs for pack in own for sample in pack) == samples
    counts = [len(own) for own in packs]
    assert len(counts) == ranks and min(counts) >= max(1, max(counts) - 1)
    assert all(len(pack) == 1 or sum(pack) <= most for own in lengths_in(packs) for pack in own)
    if sum(lengths) <= most:
        assert counts == [1] * ranks
        work = [sum(size_of(sample.shape).flops for sample in own[0]) for own in packs]
        assert max(work) - min(work) <= size_of((max(lengths),)).flops


def test_work_counts_attentions_square_and_not_tokens():
    """The long clip is 600 of work, as are three short ones: 20 tokens against 30."""
    assert lengths_in(assign_packs(samples_of([10, 10, 20, 10]), 2, 99, size_of)) == [
        [[20]],
        [[10, 10, 10]],
    ]


def test_packs_of_like_work_run_side_by_side():
    packs = assign_packs(samples_of([20, 5, 20, 5, 5, 5]), 2, 20, size_of)
    assert lengths_in(packs) == [[[20], [5, 5]]] * 2


def test_a_schedule_that_needs_more_passes_gets_smaller_packs_and_no_fillers():
    packs = assign_packs(samples_of([5] * 4), 1, 99, size_of, lambda passes: max(4, passes))
    assert lengths_in(packs) == [[[5]] * 4]
