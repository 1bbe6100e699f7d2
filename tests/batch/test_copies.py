import collections
import threading
import types

import numpy as np
import pytest

import prefetch
from prefetch import Collate, Concat, Pipeline
from tests.batch.support import clones
from tests.support import plain


@clones
def test_a_copied_batch_remembers_its_groups_and_skipped_fields(clone):
    collate = clone(Collate({"x": Concat(groups=2), "id": "skip"}))
    batch = clone(collate([{"x": [1], "id": 0}, {"x": [2, 3], "id": 1}]))
    assert plain(prefetch.shard(batch, 2)["x"]) == [[1, 0], [2, 3]]
    assert prefetch.shard(batch, 2)["id"] == [0, 1]
    with pytest.raises(ValueError, match=r"Concat\(groups=2\)"):
        prefetch.shard(batch, 1)


class Holder:
    def __init__(self, value):
        self.value = value
        self.lock = threading.Lock()
        self.itself = self


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


HOLDERS = {
    "object": (Holder, lambda item: item.value),
    "slots": (Slotted, lambda item: item.value),
    "namespace": (lambda x: types.SimpleNamespace(value=x), lambda item: item.value),
    "nested": (
        lambda x: {"a": Holder([{"b": Slotted(x)}])},
        lambda item: item["a"].value[0]["b"].value,
    ),
    "deque": (lambda x: collections.deque([x]), lambda item: item[0]),
    "memoryview": (memoryview, lambda item: item),
}


@pytest.mark.parametrize(("wrap", "unwrap"), HOLDERS.values(), ids=HOLDERS)
def test_copy_reaches_an_array_inside_any_object(wrap, unwrap):
    def source():
        buffer = np.zeros(2)
        item = wrap(buffer)
        for i in range(3):
            buffer[...] = i
            yield item

    assert [unwrap(item)[0] for item in list(Pipeline(source, copy=True))] == [0, 1, 2]


def test_copy_shares_only_sentinels_and_what_cannot_be_copied():
    items = [object(), np, len, threading.current_thread(), Holder]
    assert all(new is old for new, old in zip(Pipeline(items, copy=True), items, strict=True))
    holder = Holder([1, "a"])
    (copied,) = Pipeline([holder], copy=True)
    holder.value.clear()
    assert copied.value == [1, "a"] and copied.lock is holder.lock
