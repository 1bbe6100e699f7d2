from types import SimpleNamespace

import numpy as np
import pytest

from prefetch import Collate, Pipeline
from tests.stages.support import run_for
from tests.support import Boom, Tracked


def test_cache_serves_only_a_pass_that_ran_to_its_end():
    source = Tracked(5, fail_at=3)
    cached = Pipeline(source).cache()
    assert list(cached.take(2)) == [0, 1]
    with pytest.raises(Boom):
        list(cached)
    source.fail_at = None
    assert list(cached.repeat(3)) == [0, 1, 2, 3, 4] * 3 == [*cached, *cached, *cached]
    assert source.opened == 3


def test_cache_is_not_changed_by_a_later_stage_or_by_a_source_that_refills():
    def refilling():
        buffer = np.zeros(2)
        for i in range(3):
            buffer[:] = i
            yield {"x": buffer, "tags": [i]}

    def in_place(item):
        item["x"] += 1
        item["tags"].append(None)
        return item.pop("x").tolist(), len(item["tags"])

    passes = Pipeline(refilling, copy=True).cache().map(in_place).repeat(3)
    assert list(passes) == [([i + 1] * 2, 2) for i in range(3)] * 3


def test_cache_copies_and_counts_objects_of_any_class():
    def in_place(item):
        item.count += 1
        return item.count

    objects = Pipeline(lambda: [SimpleNamespace(count=0, x=np.zeros(999))])
    assert list(objects.cache().map(in_place).repeat(3)) == [1, 1, 1]
    with pytest.raises(ValueError, match="max_bytes"):
        list(objects.cache(max_bytes=5000))


def test_cache_copies_what_an_array_of_objects_or_a_skipped_field_holds():
    def grow(field):
        field[0].append(1)
        return len(field[0])

    lists = np.empty(1, object)
    lists[0] = []
    skipped = Pipeline([{"x": []}]).batch(1, collate_fn=Collate({"x": "skip"}))
    assert list(Pipeline([lists]).cache().map(grow).repeat(3)) == [1, 1, 1]
    assert list(skipped.cache().map(lambda batch: grow(batch["x"])).repeat(3)) == [1, 1, 1]


def test_a_cache_that_is_filled_again_in_a_later_epoch_has_the_weights_of_its_own():
    def build(weights):
        inputs = [Pipeline(range(8)), Pipeline(range(100, 110))]
        return Pipeline.mix(inputs, weights, seed=37, stop="all").cache().shuffle(6).repeat(2)

    first, state = run_for(build([1, 9]), 3)
    second, state = run_for(build([1, 1]), 17, state)
    rest = list(build([9, 1]).iterate(state))
    assert sorted(first + second + rest) == sorted([*range(8), *range(100, 110)] * 2)


def test_cache_has_a_limit():
    arrays = Pipeline([np.zeros(100, np.uint8)] * 5)
    assert len(list(arrays.cache(max_bytes=500))) == 5
    with pytest.raises(ValueError, match="item 4.*500 bytes.*max_bytes=499"):
        list(arrays.cache(max_bytes=499))
    with pytest.raises(ValueError, match="endless"):
        arrays.repeat().cache()


def test_a_resumed_cache_has_the_pass_that_the_saved_run_had():
    def build():
        return Pipeline.per_epoch(lambda epoch: range(10 * epoch, 10 * epoch + 4)).cache()

    pipeline = build()
    assert list(pipeline.iterate(epoch=2)) == [20, 21, 22, 23]
    for taken in (0, 2):
        _, state = run_for(pipeline, taken)
        assert list(build().iterate(state)) == [20, 21, 22, 23][taken:]
