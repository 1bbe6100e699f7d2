"""`bucket`, `pack` and `mix`."""

import collections
import itertools
import tracemalloc
from functools import partial

import chex
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import Collate, Pad, Pipeline
from tests.support import Tracked, read, via_json

SIZES = [4, 8, 16]


def sequences(lengths):
    return [{"t": np.full(n, i + 1)} for i, n in enumerate(lengths)]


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
        assert (batch["t_length"] > {4: 0, 8: 4, 16: 8}[batch["t"].shape[1]]).all()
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


@hypothesis.given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 8)), max_size=40))
def test_pack_puts_every_example_whole_in_one_row(lengths):
    examples = [{"a": [i + 1] * a, "b": np.full(b, i + 1.5)} for i, (a, b) in enumerate(lengths)]
    stream, found = iter(Pipeline(examples).pack(8)), []
    for row in stream:
        assert (row["a"].dtype, row["a_positions"].dtype) == (np.int64, np.int32)
        for segment in range(1, max(row["a_segment_ids"].max(), row["b_segment_ids"].max()) + 1):
            parts = {key: row[f"{key}_segment_ids"] == segment for key in "ab"}
            found.append({key: row[key][where].tolist() for key, where in parts.items()})
            for key, where in parts.items():
                assert row[f"{key}_positions"][where].tolist() == list(range(where.sum()))
        for key in "ab":
            assert ((row[key] == 0) == (row[f"{key}_segment_ids"] == 0)).all()
    expected = [example for example in read(examples) if example["a"] or example["b"]]
    assert sorted(found, key=repr) == sorted(expected, key=repr)
    assert stream.report().stages[-1].skips == len(examples) - len(expected)


def attend(tokens, positions, segments):
    table = np.random.default_rng(0).normal(size=(2, 64, 1, 4)).astype(np.float32)
    x = table[0][tokens] + table[1][positions]
    same = segments[:, None] == segments
    return jax.nn.dot_product_attention(x, x, x, mask=same[None], is_causal=True)


def test_packed_attention_equals_unpacked():
    rng = np.random.default_rng(1)
    examples = [
        {"t": rng.integers(1, 64, n), "id": np.full(n, i)} for i, n in enumerate([3, 5] * 4)
    ]
    for row in Pipeline(examples).pack(17):
        packed = attend(row["t"], row["t_positions"], row["t_segment_ids"])
        for segment in range(1, row["t_segment_ids"].max() + 1):
            where = row["id_segment_ids"] == segment
            tokens = examples[row["id"][where][0]]["t"]
            alone = attend(tokens, np.arange(len(tokens)), np.ones(len(tokens)))
            chex.assert_trees_all_close(packed[where], alone, atol=1e-5)


@pytest.mark.parametrize("sigma", [0.5, 1.0, 1.5])
def test_pack_fills_98_percent(sigma):
    lengths = np.random.default_rng(0).lognormal(np.log(55), sigma, 5000).astype(int).clip(1, 512)
    rows = list(Pipeline(sequences(lengths)).pack(512))
    assert sum((row["t"] > 0).sum() for row in rows) == lengths.sum() >= 0.98 * 512 * len(rows)


def test_pack_holds_one_block_of_an_endless_source_and_resumes_across_blocks():
    def build():
        return Pipeline(source).map(lambda i: {"t": [i] * (i % 4)}).pack(3)

    source = Tracked(10**9)
    with iter(build()) as stream:
        pairs = [(stream.state(), read(stream, 1)) for _ in range(600)]
        assert source.made < 2000
    for state, expected in pairs[250:270] + pairs[505:525]:
        with build().iterate(via_json(state)) as resumed:
            assert read(resumed, 1) == expected


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([{"t": [1]}, {"t": [1] * 5}], "'t' of example 1 has length 5.*rows of 4"),
        ([{"t": [1], "image": [[3]]}], r"'image' of example 0 is of shape \(1, 1\)"),
        ([{"label": 3}], "only scalars"),
        ([{"t": "text"}], "'t' of example 0 is str"),
        ([[1, 2]], "needs mappings"),
        ([{"t": [1]}, {"u": [1]}], r"Example 1 has the fields \['u'\]"),
        ([{"t": [1], "t_positions": [0]}], "adds 't_positions'"),
    ],
)
def test_pack_refuses(examples, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(Pipeline(examples).pack(4))


def letters(**options):
    inputs = [Pipeline(letter).repeat().prefetch() for letter in "abc"]
    return "".join(Pipeline.mix(inputs, **options).take(4000))


def test_mix_follows_the_weights_and_the_seed():
    drawn = letters(weights=[3, 0, 1])
    assert "b" not in drawn and abs(drawn.count("a") - 3000) < 100
    assert drawn == letters(weights=np.array([0.75, 0, 0.25])) != letters(weights=[3, 0, 1], seed=1)
    assert abs(letters().count("b") - 4000 / 3) < 100


def test_mix_stops_with_the_first_input_or_with_all():
    unread = Tracked(5)
    inputs = [Pipeline(range(3)), Pipeline(range(100, 200)), Pipeline([]), Pipeline(unread)]
    everything = Pipeline.mix(inputs, [1, 1, 1, 0], stop="all")
    out = list(everything)
    assert [x for x in out if x < 100] == [0, 1, 2] and sorted(out)[3:] == list(range(100, 200))
    assert len(everything) == 103 and unread.opened == 0
    assert list(everything) != out
    first = list(Pipeline.mix(inputs[:2]))
    assert {0, 1, 2} <= set(first) and len(first) < 30
    assert list(Pipeline.mix([Pipeline([])])) == []
    endless = Pipeline.mix([Pipeline([]), Pipeline(itertools.count)], stop="all")
    assert list(endless.take(3)) == [0, 1, 2]


DOCUMENTS = st.lists(st.integers(0, 30), max_size=20).map(
    lambda lengths: [{"t": 100 * i + np.arange(1, n + 1), "id": i} for i, n in enumerate(lengths)]
)


def segments_of(row):
    """The tokens of each segment, once its other fields are seen to fit them."""
    for segment in range(1, row["t_segment_ids"].max() + 1):
        where = row["t_segment_ids"] == segment
        assert row["t_positions"][where].tolist() == list(range(where.sum()))
        assert (row["id"][where] == row["t"][where] // 100).all()
        yield row["t"][where].tolist()
    padding = row["t_segment_ids"] == 0
    assert (row["t"][padding] == -100).all() and not row["id"][padding].any()


@hypothesis.given(DOCUMENTS, st.integers(1, 9))
def test_chunk_keeps_every_token_in_order_and_pads_only_the_last_row(documents, length):
    rows = list(Pipeline(documents).chunk(length, fill={"t": -100}))
    tokens = [t for document in documents for t in document["t"]]
    assert [t for row in rows for piece in segments_of(row) for t in piece] == tokens
    assert len(rows) == -(-len(tokens) // length)
    full = read(Pipeline(documents).chunk(length, drop_last=True))
    assert full == read(rows[: len(tokens) // length])


@hypothesis.given(DOCUMENTS, st.integers(1, 9), st.sampled_from(["split", "truncate"]))
def test_pack_splits_or_truncates_what_is_too_long(documents, length, overflow):
    rows = Pipeline(documents).pack(length, overflow=overflow, fill={"t": -100})
    pieces = [
        document["t"][start : start + length].tolist()
        for document in documents
        for start in range(0, len(document["t"]), length)
        if overflow == "split" or not start
    ]
    assert sorted(piece for row in rows for piece in segments_of(row)) == sorted(pieces)


@pytest.mark.parametrize("cut", [Pipeline.chunk, partial(Pipeline.pack, overflow="split")])
def test_a_document_of_any_length_takes_bounded_memory_and_resumes_in_its_middle(cut):
    endless = Pipeline([{"t": np.broadcast_to(np.int32(7), 10**12)}])
    tracemalloc.start()
    collections.deque(cut(endless, 64).take(2000), maxlen=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 10**6
    pipeline = cut(Pipeline([{"t": np.arange(n)} for n in (3, 1500, 1, 700)]), 2)
    stream = iter(pipeline)
    steps = [(stream.state(), read(stream, 1)) for _ in range(1102)]
    for state, expected in steps[253:259] + steps[510:514] + steps[748:772] + steps[-3:]:
        assert read(pipeline.iterate(via_json(state)), 1) == expected


def test_chunk_never_turns_integers_into_floats():
    with pytest.raises(ValueError, match="uint64 in some"):
        list(Pipeline([{"t": np.ones(1, np.uint64)}, {"t": [-1]}]).chunk(2))


def test_a_run_that_met_a_long_example_can_resume_with_split():
    examples = Pipeline([{"t": [1] * n} for n in [2] * 300 + [5]])
    stream, rows = iter(examples.pack(2)), []
    with pytest.raises(ValueError, match="overflow='split'"):
        rows.extend(stream)
    resumed = examples.pack(2, overflow="split").iterate(stream.state())
    assert sum(row["t"].sum() for row in [*rows, *resumed]) == 605
    with pytest.raises(ValueError, match="had overflow='split'"):
        examples.pack(2, overflow="truncate").iterate(resumed.state())


@pytest.mark.parametrize(
    ("example", "fill", "message"),
    [
        ({"a": [1], "b": [1, 2]}, 0, "lined up"),
        ({"a": [1]}, {"b": 1}, "fill names 'b'"),
        ({"a": np.ones(1, np.uint8)}, -100, "cannot hold fill=-100"),
        ({"a": [1]}, "x", "fill must be"),
    ],
)
def test_chunk_refuses(example, fill, message):
    with pytest.raises((TypeError, ValueError), match=message):
        list(Pipeline([example]).chunk(4, fill=fill))
