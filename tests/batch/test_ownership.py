import array
import collections
import dataclasses
import enum
import threading
import weakref

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from prefetch._batch.ownership import snapshot

Point = collections.namedtuple("Point", "x")
SIZES = [4, 2**15, 2**18]  # Each side of the sizes at which it traces, and copies to a buffer.


@dataclasses.dataclass
class Record:
    x: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object


@jax.tree_util.register_pytree_node_class
class Registered:
    def __init__(self, x):
        self.x = x

    def tree_flatten(self):
        return (self.x,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


class Rows(list):
    pass


class Pair(tuple):
    def __new__(cls, first, second):
        return super().__new__(cls, (first, second))


class ReadOnly(list):
    append = extend = clear = None


class Attributes(dict):
    def __init__(self, **entries):
        super().__init__(entries)
        self.__dict__ = self


def objects(x):
    holder = np.empty(1, object)
    holder[0] = x
    return holder


def by_key(item):
    return item["x"]


def by_place(item):
    return item[0]


def by_name(item):
    return item.x


CONTAINERS = {
    "dict": (lambda x: {"x": x, "n": 1}, by_key),
    "list": (lambda x: [x, 1], by_place),
    "tuple": (lambda x: (x, "a"), by_place),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x), by_key),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), by_key),
    "UserDict": (lambda x: collections.UserDict(x=x), by_key),
    "deque": (lambda x: collections.deque([x], 3), by_place),
    "list subclass": (lambda x: Rows([x]), by_place),
    "read-only list": (lambda x: ReadOnly([x]), by_place),
    "UserList": (lambda x: collections.UserList([x]), by_place),
    "tuple subclass": (lambda x: Pair(x, 1), by_place),
    "objects": (objects, by_place),
    "namedtuple": (Point, by_name),
    "dataclass": (Record, by_name),
    "frozen": (Frozen, by_name),
    "registered": (Registered, by_name),
}
each_container = pytest.mark.parametrize(("wrap", "open_"), CONTAINERS.values(), ids=CONTAINERS)


def address(x):
    return x.ctypes.data


@each_container
@pytest.mark.parametrize("size", SIZES)
def test_a_fresh_array_is_not_copied(wrap, open_, size):
    box = [wrap(np.ones(size).reshape(2, -1))]
    before = address(open_(box[0]))
    assert address(open_(snapshot(box))) == before


@each_container
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("kept", ["array", "base", "container"])
def test_what_the_caller_can_still_reach_is_copied(wrap, open_, size, kept):
    box = [wrap(np.ones(size)[1:])]
    kind = type(box[0])
    handle = {"array": open_, "base": lambda x: open_(x).base, "container": lambda x: x}[kept](
        box[0]
    )
    owned = snapshot(box)
    (open_(handle) if kept == "container" else handle)[:] = 0
    assert type(owned) is kind and open_(owned).all()


@hypothesis.given(st.lists(st.sampled_from(list(CONTAINERS)), max_size=5), st.data())
def test_a_reference_at_any_level_is_seen(names, data):
    level = data.draw(st.integers(-1, len(names)))
    box = [np.ones(data.draw(st.sampled_from(SIZES[:2])))]
    before, handle = address(box[0]), None
    for i in range(len(names) + 1):
        handle = box[0] if i == level else handle
        box[0] = CONTAINERS[names[i]][0](box[0]) if i < len(names) else box[0]
    owned = snapshot(box)
    for name in reversed(names):
        owned = CONTAINERS[name][1](owned)
    assert (address(owned) == before) == (level < 0) and owned.all()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: [1, 2], list.clear),
        (lambda: {"a": 1}, dict.clear),
        (lambda: {1}, set.clear),
        (lambda: Rows([1]), list.clear),
        (lambda: collections.Counter("a"), dict.clear),
        (lambda: Record(1), lambda record: setattr(record, "x", 2)),
        (lambda: bytearray(b"ab"), bytearray.clear),
        (lambda: array.array("i", [1, 2]), array.array.reverse),
        (lambda: memoryview(bytearray(b"ab")), lambda view: view.__setitem__(0, 0)),
        (lambda: np.array(["a"]), lambda text: text.fill("b")),
        (lambda: np.ones(2, "i4,i4")[0], lambda record: record.__setitem__(0, 5)),
    ],
)
def test_other_mutable_values_keep_their_contents(make, change):
    value = make()
    owned = snapshot([value])
    change(value)
    assert type(owned) is type(value) and owned == make()


def test_a_subclass_keeps_its_attributes_and_its_constructor_is_not_called_again():
    class Doubled(dict):
        def __init__(self, raw):
            super().__init__(x=2 * raw["x"])
            self.x, self.name = self["x"], "a"

    item = Doubled({"x": np.ones(1)})
    owned = snapshot([item])
    assert owned["x"] == 2 and owned.x is owned["x"] is not item.x and owned.name == "a"

    item = Attributes(x=1)
    owned = snapshot([item])
    owned["x"] = 2
    assert (owned.x, item.x) == (2, 1)

    item = collections.defaultdict(list), collections.deque([1], 3)
    owned = snapshot([item])
    assert owned[0].default_factory is list and owned[1].maxlen == 3


def test_a_graph_in_an_item_does_not_keep_its_other_parts_from_being_copied():
    x, graph = np.ones(2), {}
    graph["self"] = graph
    owned = snapshot([{"graph": graph, "x": x}])
    assert owned["graph"] is graph and owned["x"] is not x


def test_a_masked_array_owns_its_mask():
    mask = np.array([False, True])
    owned = snapshot([np.ma.masked_array(np.ones(2), mask)])
    mask[:] = False
    assert owned.mask.tolist() == [False, True]


def test_an_array_on_a_reused_bytearray_or_in_a_weak_cache_is_copied():
    raw = bytearray(b"\1\1")
    owned = snapshot([np.frombuffer(raw, np.uint8)])
    raw[0] = 0
    assert owned.all()

    box = [np.ones(2)]
    cached = weakref.ref(box[0])
    assert snapshot(box) is not cached()


def test_a_read_only_alias_of_a_writable_array_is_copied():
    buffer = np.ones(4)
    alias = buffer.view()
    alias.flags.writeable = False
    assert not np.shares_memory(snapshot([alias]), buffer)


def test_what_cannot_change_or_is_not_ours_to_copy_passes_as_it_is(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(8))
    read_only = np.arange(8).reshape(2, 4)
    read_only.flags.writeable = False
    looped = [np.ones(2)]
    looped.append(looped)
    deep = ()
    for _ in range(2000):
        deep = (deep, np.float32)
    assert snapshot([read_only]) is read_only
    for value in (
        read_only[0],
        np.load(tmp_path / "x.npy", mmap_mode="r")[2:],
        np.broadcast_to(np.ones(1), 10**15),
        np.lib.stride_tricks.as_strided(np.ones(1), (10**15,), (0,)),
        jnp.ones(2),
        threading.Lock(),
        Frozen("a"),
        enum.Enum("Kind", {"A": ([1], 2)}, type=tuple).A,
        looped,
        deep,
    ):
        assert snapshot([value]) is value


def test_large_arrays_that_only_the_item_and_its_input_share_are_not_copied():
    def shifted(example):
        return {"inputs": example["x"][:-1], "targets": example["x"][1:], "x": example["x"]}

    given = [{"x": np.ones(SIZES[1])}]
    owned = snapshot([shifted(given[0])], given=given)
    assert all(np.shares_memory(x, given[0]["x"]) for x in owned.values())

    del owned
    kept = given[0]
    owned = snapshot([shifted(given[0])], given=given)
    assert not any(np.shares_memory(x, kept["x"]) for x in owned.values())


def test_an_array_that_is_in_an_item_twice_is_copied_once():
    x = np.ones(2)
    first, second = snapshot([(x, x)])
    assert first is second and first is not x
