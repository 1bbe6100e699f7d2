import chex
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import Collate, DataLoader, Pad, Pipeline
from tests.stages.support import flattened, run_for, sequences
from tests.support import Tracked, read, via_json


def test_batch():
    numbers = Pipeline(range(5))
    assert read(numbers.batch(3)) == [[0, 1, 2], [3, 4]]
    assert read(numbers.batch(3, drop_last=True)) == [[0, 1, 2]]
    assert read(numbers.batch(3, pad_last=True))[1] == ([3, 4, 4], [1, 1, 0])
    weighted = numbers.map(lambda x: {"w": [x, x]}).batch(3, pad_last=True, mask_key="w")
    assert read(weighted)[1] == {"w": [[3, 3], [4, 4], [0, 0]]}


BATCHED = {
    "batch": lambda size: Pipeline(range(50)).shuffle(9).batch(size),
    "loader": lambda size: DataLoader(range(50), size, True),
    "sampler": lambda size: DataLoader(range(50), size, sampler=range(49, -1, -1)),
    "iterable": lambda size: DataLoader(lambda: range(50), size),
    "weighted": lambda size: DataLoader(range(50), size, weights=np.arange(50)),
}


@hypothesis.settings(max_examples=120)
@hypothesis.given(
    st.sampled_from(sorted(BATCHED)),
    st.booleans(),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 3)), max_size=4),
)
def test_the_batch_size_may_change_at_every_resume(name, held, changes):
    def build(size):
        batches = BATCHED[name](size).repeat(3)
        return batches.shuffle(3) if held else batches

    got, state = [], None
    for size, steps in changes:
        batches, state = run_for(build(size), steps, state)
        assert held or all(len(batch) <= size for batch in batches)
        got += batches
    got += read(build(4).iterate(state))
    arrange = sorted if held else list
    assert arrange(flattened(got)) == arrange(flattened(read(BATCHED[name](1).repeat(3))))


def test_a_new_batch_size_is_logged(caplog):
    caplog.set_level("INFO", "absl")
    _, state = run_for(DataLoader(range(20), 2), 3)
    assert read(DataLoader(range(20), 8).iterate(state)) == [[*range(6, 14)], [*range(14, 20)]]
    assert "batch size from 2 to 8" in caplog.text


SIZES = [4, 8, 16]


def size(example):
    return len(example["t"])


def test_bucket_traces_once_per_size_and_loses_nothing():
    chex.clear_trace_counter()
    step = jax.jit(chex.assert_max_traces(lambda b: b["t"][:, 0] * b["mask"], n=len(SIZES)))
    examples = sequences(np.random.default_rng(0).integers(1, 17, 101))
    collate = Collate({"t": Pad(SIZES)})
    seen, shapes = [], set()
    for batch in Pipeline(examples).bucket(
        size, SIZES, [8, 4, 2], collate_fn=collate, pad_last=True
    ):
        seen += step(batch).tolist()
        shapes.add(batch["t"].shape)
        is_long = batch["t_length"] > {4: 0, 8: 4, 16: 8}[batch["t"].shape[1]]
        assert (is_long == batch["mask"]).all()
    assert sorted(filter(None, seen)) == list(range(1, 102))
    assert shapes == {(8, 4), (4, 8), (2, 16)}


def test_bucket_is_short_only_at_the_end():
    numbers = Pipeline([1, 5, 2, 3, 6, 9])
    assert read(numbers.bucket(int, SIZES, 2)) == [[1, 2], [5, 6], [3], [9]]
    assert read(numbers.bucket(int, SIZES, 2, drop_last=True)) == [[1, 2], [5, 6]]
    with pytest.raises(ValueError, match="Example 5 has length 9.*sizes is 8"):
        list(numbers.bucket(int, [4, 8], 2))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_rare_length_waits_no_longer_than_the_look_back(drop_last):
    def build():
        lengths = Pipeline(Tracked(10**9, make=lambda i: 16 if i == 3 else 1))
        return lengths.map(lambda x: reads.append(x) or x).bucket(
            int, SIZES, 500, drop_last=drop_last
        )

    reads, states, batches = [], [], []
    with iter(build()) as stream:
        for _ in range(23):
            states.append(stream.state())
            batches += read(stream, 1)
    assert batches.index([16]) == 20
    for position in range(18, 23):
        reads.clear()
        with build().iterate(via_json(states[position])) as resumed:
            assert read(resumed, 1) == [batches[position]]
        assert len(reads) <= 10_001 + 500


def test_a_batch_that_fills_as_another_expires_resumes_between_the_two():
    pipeline = Pipeline([16] + [1] * 10_005).bucket(int, SIZES, 1000)
    stream = iter(pipeline)
    read(stream, 10)
    assert read(pipeline.iterate(stream.state())) == read(stream) == [[16], [1] * 5]


def test_a_resumed_stream_counts_what_is_left_in_batches_of_its_new_size():
    with iter(Pipeline(range(20)).batch(3).stack(2, drop_last=True)) as stream:
        next(stream)
        state = via_json(stream.state())
    resumed = Pipeline(range(20)).batch(2).stack(3, drop_last=True).iterate(state)
    assert len(resumed) == len(read(resumed)) == 2
