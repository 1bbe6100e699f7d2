import array
import collections
import contextlib
import dataclasses
import types
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse

from prefetch import Pipeline, pad_and_mask, shard, to_device, unpad, unshard
from tests import support
from tests.batch.support import PADDED, X
from tests.support import DEVICES, plain


class Graph(NamedTuple):
    nodes: Any
    edges: Any = None


@dataclasses.dataclass(frozen=True)
class Plain:
    x: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Registered:
    x: Any
    name: str = dataclasses.field(default="static", metadata={"static": True})


class ArrayLike:
    def __array__(self, dtype=None, copy=None):
        return X


def memmap(tmp_path):
    np.save(tmp_path / "x.npy", X)
    return np.load(tmp_path / "x.npy", mmap_mode="r")


ARRAYS = {
    "int64": lambda _: X,
    "uint8": lambda _: X.astype(np.uint8),
    "float64": lambda _: X.astype(float),
    "complex": lambda _: X.astype(np.complex64),
    "bfloat16": lambda _: X.astype(jnp.bfloat16),
    "big-endian": lambda _: X.astype(">i4"),
    "strided": lambda _: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    "Fortran": lambda _: np.asfortranarray(X),
    "read-only": lambda _: np.broadcast_to(X, X.shape),
    "memmap": memmap,
    "jax": lambda _: jnp.asarray(X),
    "__array__": lambda _: ArrayLike(),
    "lists": lambda _: X.tolist(),
    "list of tuples": lambda _: [tuple(row) for row in X],
}
STRUCTURES = {
    "tuple": (lambda x: (x,), lambda b: b[0]),
    "list": (lambda x: [x, x], lambda b: b[1]),
    "list with text first": (lambda x: [("a", "b"), x], lambda b: b[1]),
    "NamedTuple with None": (Graph, lambda b: b.nodes),
    "dataclass": (Plain, lambda b: b.x),
    "registered": (Registered, lambda b: b.x),
    "mixed keys": (lambda x: {2: x, "a": x}, lambda b: b[2]),
    "OrderedDict": (lambda x: collections.OrderedDict(x=x), lambda b: b["x"]),
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda b: b["x"]),
    "UserDict": (lambda x: collections.UserDict(x=x), lambda b: b["x"]),
    "read-only mapping": (lambda x: types.MappingProxyType({"x": x}), lambda b: b["x"]),
}
HOST_FIELDS = [
    *("text", b"bytes", ["a", "b"], [["a"], ["b", "c"]], np.array(["a"]), np.array([{}, 1]), []),
    *(None, 3, 2.5, np.float32(1), np.array(4), jnp.array(4), object(), np.ndarray),
]


@pytest.mark.parametrize("make", ARRAYS.values(), ids=ARRAYS)
def test_every_kind_of_array_is_padded_split_and_placed(make, tmp_path):
    given = make(tmp_path)
    padded = pad_and_mask({"x": given}, 8)
    assert padded["x"].dtype == np.asarray(given).dtype
    assert plain(padded) == {"x": PADDED, "mask": [1] * 3 + [0] * 5}
    for placed in (
        unshard(to_device(shard(padded))),
        to_device(padded, sharding=jax.devices()[-1]),
    ):
        assert isinstance(placed["x"], jax.Array) and plain(placed["x"]) == PADDED
    assert (
        plain(to_device([given, X], sharding=jax.devices()[0])[0])
        == X.tolist()
        == np.asarray(given).tolist()
    )


@pytest.mark.parametrize(("wrap", "unwrap"), STRUCTURES.values(), ids=STRUCTURES)
def test_structure_is_kept(wrap, unwrap):
    batch = wrap(X)
    out = shard(pad_and_mask({"inner": batch}, 8))["inner"]
    assert type(out) is type(batch)
    assert plain(unwrap(unshard(to_device(out)))) == PADDED
    assert unwrap(batch) is X


def test_a_mapping_that_jax_cannot_read_is_placed_as_a_dict():
    placed = to_device(collections.UserDict(b=np.ones(DEVICES), a=np.ones(DEVICES)))
    assert list(placed) == ["b", "a"]
    chex.assert_trees_all_equal(jax.pmap(lambda b: b)(placed), placed)


@pytest.mark.parametrize("field", HOST_FIELDS, ids=lambda field: type(field).__name__)
def test_host_fields_pass_as_they_are(field):
    placed = to_device(shard(pad_and_mask({"x": X, "host": field}, 8)))
    assert placed["host"] is field
    with contextlib.suppress(ValueError):  # A list of another length does not match the mask.
        assert unpad(placed, placed["mask"])["host"] is field
    with pytest.raises(ValueError, match=r"holds no array.*batch\['host'\].*np.asarray"):
        shard({"host": field})


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    placed = to_device(shard(pad_and_mask({"key": keys}, 8)))
    assert placed["key"].dtype == keys.dtype and len(placed["key"].devices()) == DEVICES
    assert (unpad(placed["key"], placed["mask"]) == keys).all()


def looped():
    batch = {"x": X, "again": []}
    batch["again"] += [batch, batch]
    return batch


def looped_list():
    rows = [1]
    rows += [rows, rows]
    return rows


ERRORS = {
    r"(?s)batch\['a'\]\[0\] has 13 rows, which 8 devices.*pad_and_mask\(batch, 16\)": lambda: shard(
        {"a": [np.ones(13)]}, 8
    ),
    r"batch.nodes has 3 rows, too many to pad to 2.*at least 3": lambda: pad_and_mask(Graph(X), 2),
    r"batch\[1\] has 2 rows, but batch\[0\] has 3": lambda: pad_and_mask((X, X[:2]), 4),
    r"already has an entry 'mask'.*mask_key": lambda: pad_and_mask({"mask": X}, 3),
    r"batch\['w'\], which is not an array": lambda: pad_and_mask({"x": X, "w": 1}, 4, mask_key="w"),
    r"uint8, which cannot hold fill=-1": lambda: pad_and_mask(X.astype(np.uint8), 4, fill=-1),
    r"cannot hold fill=nan": lambda: pad_and_mask(X, 4, fill=np.nan),
    r"no row to repeat": lambda: pad_and_mask(X[:0], 4, fill="edge"),
    r"batch\['t'\] is a list whose rows differ": lambda: shard({"t": [[1], [2, 3]]}, 2),
    r"masked array.*filled": lambda: shard(np.ma.masked_equal(X, 1), 3),
    r"no 64-bit type": lambda: shard([2**63, -1], 2),
    r"more than 100 levels deep": lambda: shard(looped()),
    r"contains itself": lambda: shard(looped_list()),
    r"outputs\['y'\] has shape \(3, 2\).*\(4,\)": lambda: unpad({"y": X}, np.ones(4)),
    r"Pass a row mask": lambda: unpad(X, np.ones((3, 2, 1))),
    r"not \(devices, rows": lambda: unshard(np.ones(3)),
    r"batch\['x'\] has shape \(16,\).*leading axis of \d.*shard\(\)": lambda: to_device(
        {"x": np.ones(16)}
    ),
    r"batch\['id'\] is int64 and holds 4294967301.*x64": lambda: to_device({"id": [2**32 + 5]}, 1),
    r"holds -2147483649": lambda: to_device(np.array([-(2**31) - 1], ">i8"), 1),
    r"uint64 and holds 4294967296": lambda: to_device(np.array([2**32], np.uint64), 1),
}


@pytest.mark.parametrize(("message", "call"), ERRORS.items(), ids=range(len(ERRORS)))
def test_bad_input_names_the_leaf_and_the_remedy(message, call):
    with pytest.raises(ValueError, match=message):
        call()


def test_large_integers_are_kept_exactly():
    assert plain(shard([2**63 + 1, 1], 1)) == [[2**63 + 1, 1]]
    assert plain(to_device([[2**31 - 1, -(2**31)]], 1)) == [[2**31 - 1, -(2**31)]]
    with jax.enable_x64(True):
        assert plain(to_device([2**32 + 5], 1)) == [2**32 + 5]


@pytest.mark.parametrize("bad", [np.ones(9), np.array([2**40]), "text", (X, X[:1])])
def test_a_bad_batch_fails_after_the_good_ones(bad):
    stream = iter(Pipeline([X, X, bad, X]).pad_and_mask(8).shard().prefetch_to_device(4))
    assert len(support.read(stream, 2)) == 2
    with pytest.raises(ValueError, match="batch"):
        next(stream)


@pytest.mark.parametrize(
    ("value", "advice"),
    [
        (sparse.csr_array(X), "toarray"),
        (np.zeros(3, [("a", int), ("b", "U1")]), "dtype.names"),
        (array.array("i", [1]), "np.array"),
        (collections.deque([X]), "np.array"),
        (range(3), "np.array"),
    ],
)
def test_a_container_of_numbers_stays_on_the_host_only_by_name(value, advice):
    device = jax.devices()[0]
    for field in (value, [value, value]):
        with pytest.raises(TypeError, match=f"'odd'.* is a {type(value).__name__}.*{advice}"):
            to_device({"x": X, "odd": field}, sharding=device)
    assert to_device({"x": X, "odd": value}, sharding=device, on_host="odd")["odd"] is value
