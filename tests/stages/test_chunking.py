import collections
import tracemalloc
from functools import partial

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import Pipeline
from tests.stages.support import DOCUMENTS, segments_of
from tests.support import read, via_json


@hypothesis.given(DOCUMENTS, st.integers(1, 9))
def test_chunk_keeps_every_token_in_order_and_pads_only_the_last_row(documents, length):
    rows = list(Pipeline(documents).chunk(length, fill={"t": -100}))
    tokens = [t for document in documents for t in document["t"]]
    assert [t for row in rows for piece in segments_of(row) for t in piece] == tokens
    assert len(rows) == -(-len(tokens) // length)
    full = read(Pipeline(documents).chunk(length, drop_last=True))
    assert full == read(rows[: len(tokens) // length])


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
