import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm.data import buckets
from mm.data.order import Order, assign

SHAPES = [(1, 16, 16), (5, 16, 32), (5, 32, 16), (9, 32, 32)]
BUCKETS = st.lists(st.integers(0, 3), min_size=1, max_size=60).map(np.array)


def epoch(order, number):
    first = number * order.steps_per_epoch + 1
    return [order.samples(step) for step in range(first, first + order.steps_per_epoch)]


@given(BUCKETS, st.integers(1, 9), st.integers(0, 3))
def test_every_clip_trains_each_epoch_with_the_fewest_repeats(bucket, size, number):
    batches = epoch(Order(SHAPES, bucket, size, seed=0), number)
    counts = Counter(sample.clip for batch in batches for sample in batch)
    assert set(counts) == set(range(len(bucket)))
    assert all(len(batch) == size for batch in batches)
    assert counts.total() < len(bucket) + size
    assert max(counts.values()) - min(counts.values()) <= 1
    assert sum(len({sample.shape for sample in batch}) > 1 for batch in batches) <= len(SHAPES)


@given(BUCKETS, st.lists(st.integers(1, 50), max_size=6))
def test_a_step_does_not_depend_on_the_steps_asked_before(bucket, steps):
    used = Order(SHAPES, bucket, 4, seed=1)
    for step in steps:
        assert used.samples(step) == Order(SHAPES, bucket, 4, seed=1).samples(step)


def test_epochs_and_seeds_shuffle_differently():
    def clips(seed, number):
        return [s.clip for b in epoch(Order(SHAPES, np.zeros(40, int), 4, seed), number) for s in b]

    assert len({tuple(clips(seed, number)) for seed in (0, 1) for number in (0, 1)}) == 4


@given(BUCKETS, st.integers(1, 4), st.integers(1, 5), st.integers(1, 3))
def test_dealing_partitions_a_batch_evenly(bucket, ranks, share, micro):
    samples = Order(SHAPES, bucket, ranks * share, seed=0).samples(1)
    hands = assign(samples, ranks, micro)
    assert sorted(sample for hand in hands for job in hand for sample in job) == samples
    for hand in hands:
        assert sum(map(len, hand)) == share
        assert all(len(job) <= micro and len({s.shape for s in job}) == 1 for job in hand)
    loads = [sum(math.prod(sample.shape) for job in hand for sample in job) for hand in hands]
    assert max(loads) - min(loads) <= max(math.prod(sample.shape) for sample in samples)


@pytest.mark.parametrize("weights", [(1, 1), (1, 9), (0.01, 1)])
def test_datasets_mix_by_weight_and_each_is_read_through(weights):
    mix = [(np.arange(3), weights[0]), (np.arange(3, 43), weights[1])]
    order = Order(SHAPES, np.zeros(43, int), 4, 0, mix)
    clips = np.array([s.clip for step in range(1, 2201) for s in order.samples(step)])
    assert (clips < 3).mean() == pytest.approx(weights[0] / sum(weights), rel=0.15)
    assert set(clips) == set(range(43))


@pytest.mark.parametrize(
    ("height", "width", "seconds", "expected"),
    [
        (1080, 1920, 10, (17, 480, 832)),
        (1920, 1080, 10, (9, 832, 480)),  # proportions come before length
        (1080, 1920, 1.5, (9, 480, 832)),
        (360, 640, 10, (17, 240, 416)),  # no upscaling where a smaller bucket exists
        (90, 160, 10, (17, 240, 416)),
        (3000, 2000, 0, (1, 832, 480)),
        (1080, 1920, 1.0, None),  # 8 frames, and never quietly an image
    ],
)
def test_bucket_choice(height, width, seconds, expected):
    shapes = buckets.with_stills([(17, 240, 416), (17, 480, 832), (9, 480, 832), (9, 832, 480)])
    (index,) = buckets.assign(shapes, *np.array([[height], [width], [seconds]], float), fps=8)
    assert (None if index == buckets.NONE else shapes[index]) == expected
