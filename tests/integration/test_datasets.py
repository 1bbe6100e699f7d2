import json

import datasets
import numpy as np
import pytest

from prefetch import Collate, DataLoader, Pipeline
from tests.integration.support import COLUMNS, assert_all_arrive
from tests.stages.support import run_for
from tests.support import plain, read


@pytest.mark.parametrize("form", [None, "numpy", "torch"])
def test_a_hugging_face_table(form):
    table = datasets.Dataset.from_dict(COLUMNS).with_format(form)
    assert_all_arrive(Pipeline(lambda: table.iter(8)))
    assert_all_arrive(Pipeline(table).batch(8))
    assert_all_arrive(DataLoader(table, 8, num_workers=2, processes=False))


def test_hugging_face_streaming_from_a_local_file(tmp_path):
    path = tmp_path / "data.jsonl"
    rows = [{"x": x, "name": name} for x, name in zip(*COLUMNS.values())]
    path.write_text("\n".join(map(json.dumps, rows)))
    stream = datasets.Dataset.from_json(str(path), streaming=True, cache_dir=str(tmp_path))
    assert_all_arrive(Pipeline(stream).batch(8))
    assert_all_arrive(DataLoader(stream, 8, num_workers=2))


def test_a_ragged_hugging_face_column():
    table = datasets.Dataset.from_dict({"t": [[1], [], [2, 3]]})
    (batch,) = DataLoader(table, 3, collate_fn=Collate({"t": "pad"}))
    assert plain(batch["t"]) == [[1, 0], [0, 0], [2, 3]] and batch["t"].dtype == np.int64


@pytest.mark.parametrize("then", [lambda s: s, lambda s: s.map(dict).filter(bool).take(900)])
def test_a_streaming_dataset_with_a_shuffle_buffer_resumes_exactly(stream_of, then):
    def build(seed=0):
        return Pipeline(then(stream_of().shuffle(seed=seed, buffer_size=50)), own_state=True)

    head, state = run_for(build(), 400)
    assert head + read(build().iterate(state)) == read(build())
    with pytest.raises(ValueError, match="gives other items"):
        next(build(seed=1).iterate(state))


@pytest.mark.subprocess
def test_hugging_faces_datasets():
    table = datasets.Dataset.from_dict({"x": range(12), "text": list("abcdefghijkl")})
    assert read(DataLoader(table, 5, True, processes=True)) == read(DataLoader(table, 5, True))
    shuffled = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=3)
    loader = DataLoader(shuffled, 6, num_workers=2, processes=True, persistent_workers=True)
    first, second = (
        np.concatenate([batch["x"] for batch in loader.repeat(2)]).reshape(2, 12).tolist()
    )
    assert sorted(first) == sorted(second) == [*range(12)] and first != second
