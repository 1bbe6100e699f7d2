import chex
import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import Pipeline
from tests.stages.support import DOCUMENTS, segments_of, sequences
from tests.support import Tracked, read, via_json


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


@hypothesis.given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 4)), max_size=30))
def test_a_length_for_each_key_keeps_each_example_in_one_row_and_resumes(lengths):
    examples = [{"a": [i + 1] * a, "b": [i + 1] * b} for i, (a, b) in enumerate(lengths)]
    packed = Pipeline(examples).pack({"a": 7, "b": 3}, overflow="truncate")
    found = []
    for row in packed:
        assert (row["a"].shape, row["b_positions"].shape) == ((7,), (3,))
        for segment in range(1, row["a_segment_ids"].max() + 1):
            found.append({k: row[k][row[f"{k}_segment_ids"] == segment].tolist() for k in "ab"})
    expected = [{"a": example["a"][:7], "b": example["b"][:3]} for example in examples]
    assert sorted(found, key=lambda example: example["a"]) == expected
    stream = iter(packed)
    next(stream, None)
    reordered = Pipeline(examples).pack({"b": 3, "a": 7}, overflow="truncate")
    assert read(reordered.iterate(via_json(stream.state()))) == read(stream)


def test_a_length_for_each_key_fills_the_tighter_one():
    lengths = np.random.default_rng(0).integers(1, [128, 64], (3000, 2))
    examples = [{"a": np.ones(a, int), "b": np.ones(b, int)} for a, b in lengths]
    rows = list(Pipeline(examples).pack({"a": 512, "b": 128}))
    assert np.mean([row["b"] for row in rows]) > 0.98


@pytest.mark.parametrize(
    ("length", "overflow", "message"),
    [
        ({"a": 9, "b": 1}, "error", "'b' of example 0 has length 2.*rows of 1"),
        ({"a": 9}, "error", r"lengths for \['a'\].*each field"),
        ({"a": 9, "b": 0}, "error", r"length\['b'\] must be at least 1"),
        ({"a": 9, "b": 1}, "split", "truncate"),
    ],
)
def test_lengths_that_do_not_suit_the_examples(length, overflow, message):
    with pytest.raises(ValueError, match=message):
        list(Pipeline([{"a": [1] * 5, "b": [1, 2]}]).pack(length, overflow=overflow))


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


def test_a_run_that_met_a_long_example_can_resume_with_split():
    examples = Pipeline([{"t": [1] * n} for n in [2] * 300 + [5]])
    stream, rows = iter(examples.pack(2)), []
    with pytest.raises(ValueError, match="overflow='split'"):
        rows.extend(stream)
    resumed = examples.pack(2, overflow="split").iterate(stream.state())
    assert sum(row["t"].sum() for row in [*rows, *resumed]) == 605
    with pytest.raises(ValueError, match="had overflow='split'"):
        examples.pack(2, overflow="truncate").iterate(resumed.state())
