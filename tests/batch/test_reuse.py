import collections
import dataclasses
import itertools
import warnings

import numpy as np
import pytest

from prefetch import Pipeline, py_prefetch
from tests import support
from tests.support import DEVICES, read


def refilling(wrap=lambda x: {"image": x}, shape=(DEVICES, 2)):
    def source():
        buffer = support.aligned(shape)
        for i in range(12):
            buffer[...] = i
            yield wrap(buffer)

    return source


@dataclasses.dataclass(frozen=True)
class Frozen:
    image: np.ndarray


HOLDERS = {
    "prefetch": lambda p: p.prefetch(),
    "two buffers": lambda p: p.prefetch().prefetch(),
    "workers": lambda p: p.map(lambda x: x, workers=2),
    "batch": lambda p: p.batch(3),
    "shuffle": lambda p: p.shuffle(3),
    "views": lambda p: p.pad_and_mask(DEVICES).shard().prefetch().repeat(2),
    "buffer, then device": lambda p: p.prefetch().prefetch_to_device(),
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
def test_a_refilled_array_warns_once_and_is_safe_with_copy(hold):
    with pytest.warns(RuntimeWarning, match=r"item\['image'\].*copy=True") as caught:
        list(hold(Pipeline(refilling())))
    assert len(caught) == 1
    fresh = refilling(lambda x: {"image": x.copy()})
    assert read(list(hold(Pipeline(refilling(), copy=True)))) == read(list(hold(Pipeline(fresh))))


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: x, lambda x: x),
        (lambda x: x[::2], lambda x: x),
        (lambda x: [0, (x,)], lambda x: x[1][0]),
        (Frozen, lambda x: x.image),
        (lambda x: collections.UserDict(a=x), lambda x: x["a"]),
    ],
)
def test_reuse_is_found_in_any_container(wrap, unwrap):
    with pytest.warns(RuntimeWarning, match="copy=True"):
        list(py_prefetch(refilling(wrap, (300, 300))))
    items = list(py_prefetch(refilling(wrap), copy=True))
    assert [unwrap(item).max() for item in items] == list(range(12))


def test_one_dict_refilled_with_new_arrays_warns():
    def source():
        batch = {}
        for i in range(5):
            batch["x"] = np.array([i])
            yield batch

    with pytest.warns(RuntimeWarning, match=r"item\['x'\]"):
        list(py_prefetch(source))
    assert read(list(py_prefetch(source, copy=True))) == [{"x": [i]} for i in range(5)]


def test_there_is_no_warning_where_nothing_can_go_wrong():
    data = np.arange(20)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        list(py_prefetch(itertools.repeat({"x": data}, 9)))
        list(py_prefetch(data[i : i + 5] for i in range(9)))
        list(Pipeline(refilling()).map(lambda batch: batch["image"] + 1).prefetch())
        for batch in py_prefetch(np.zeros(3) for _ in range(9)):
            batch += 1
        placed = list(Pipeline(refilling()).pad_and_mask(DEVICES).shard().prefetch_to_device())
    assert [float(batch["image"].max()) for batch in placed] == list(range(12))


def test_items_are_any_objects_and_pass_by_reference():
    loop = []
    loop += [loop, loop]
    items = [None, loop, object(), StopIteration(), Exception(), {1: 1, "a": 2}, [[1], [2, 3]]]
    assert all(a is b for a, b in zip(py_prefetch(items), items, strict=True))
    assert next(py_prefetch([{"x": items[2]}], copy=True))["x"] is items[2]
