import dataclasses
import itertools
import tracemalloc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import prefetch
from prefetch import Collate, Concat, Pad, Pipeline
from tests import support
from tests.batch.support import collate
from tests.support import plain


class Point(NamedTuple):
    x: Any
    missing: Any = None


@dataclasses.dataclass(frozen=True)
class Box:
    corner: Any
    name: Any

    def __post_init__(self):
        assert isinstance(self.name, str)


def test_structure_is_kept_and_a_list_of_numbers_is_one_array():
    examples = [{"b": (Point([i, i + 1]), [np.ones(2), i]), "a": Box(i, "n")} for i in range(3)]
    batch = Collate()(examples)
    assert list(batch) == ["b", "a"]
    assert plain(batch["b"]) == (Point([[0, 1], [1, 2], [2, 3]]), [[[1, 1]] * 3, [0, 1, 2]])
    assert batch["a"].corner.tolist() == [0, 1, 2] and batch["a"].name == ["n"] * 3
    assert plain(Collate()([{"a": 1, "b": 2}, {"b": 4, "a": 3}])) == {"a": [1, 3], "b": [2, 4]}


def test_strings_and_other_objects_stay_a_list():
    for values in (["a", "b"], [b"a", None], [["a"], [], ["b", "c"]], [object(), object()]):
        assert Collate()(values) == values


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 2], np.int64),
        ([1, 2.5], np.float64),
        ([True, False], np.bool_),
        ([True, 2], np.int64),
        ([np.uint8(1), 300], np.int64),
        ([np.float32(1), np.float32(2)], np.float32),
        ([np.array([1], np.uint8), np.array([-1], np.int8)], np.int16),
        ([np.array([1]), [2.5]], np.float64),
        ([jnp.ones(2, jnp.bfloat16)] * 2, jnp.bfloat16),
        ([1, 2**63 + 1], np.uint64),
        ([[], []], np.int64),
    ],
)
def test_dtypes_are_promoted_across_the_examples(values, dtype):
    batch = Collate()(values)
    assert type(batch) is np.ndarray and batch.dtype == dtype and batch.tolist() == plain(values)


@pytest.mark.parametrize("mode", ["pad", "concat", Pad([4]), Concat([4])])
def test_an_empty_list_does_not_change_the_dtype(mode):
    assert collate(mode, [], np.array([1], np.int16))["x"].dtype == np.int16
    assert collate(mode, np.array([]), [1])["x"].dtype == np.int64
    assert collate(mode, [], [])["x"].dtype == np.int64
    assert collate(mode, [1], [2.5])["x"].dtype == np.float64
    assert collate(mode, [], [[1.0, 2.0]])["x"].shape[-1] == 2


def test_typed_keys_stack():
    keys = jax.random.split(jax.random.key(0), 3)
    assert (Collate()(list(keys)) == keys).all()


@pytest.mark.parametrize("mode", ["stack", "pad", "concat"])
def test_each_example_is_copied_once(mode):
    values = [np.ones(100_000, np.float32) for _ in range(8)]
    tracemalloc.start()
    batch = collate(mode, *values)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * batch["x"].nbytes


def test_skipped_fields_ride_along_on_the_host():
    examples = [{"x": i, "raw": np.arange(i), "id": i} for i in range(3)]
    pipeline = Pipeline(examples).batch(3, collate_fn=Collate({"raw": "skip", "id": "skip"}))
    (batch,) = Pipeline(pipeline, copy=True).pad_and_mask(8).shard().prefetch_to_device()
    assert batch["id"] == [0, 1, 2]
    assert [type(raw) for raw in batch["raw"]] == [np.ndarray] * 3


def looped():
    example = {}
    example["self"] = example
    return example


ERRORS = {
    r"'a.b' has shape \(1,\) in example 0 and \(2,\) in example 2.*\{'a.b': 'pad'\}": lambda: (
        Collate()([{"a": {"b": b}} for b in ([1], [1], [1, 2])])
    ),
    r"'b' is in example 0 but missing from example 1": lambda: Collate()(
        [{"a": 1, "b": 1}, {"a": 1}]
    ),
    r"'c' is in example 1 but missing from example 0": lambda: Collate()(
        [{"a": 1}, {"a": 1, "c": 1}]
    ),
    r"missing from example": lambda: Collate()([{"a": 1}, {"b": 1}]),
    r"'1' is in example 1": lambda: Collate()([(1,), (1, 2)]),
    r"'x' is NoneType in example 1.*'skip'": lambda: collate("stack", 1, None),
    r"'x' is str in example 0": lambda: collate("stack", "1", 1),
    r"'x' is int in example 1, but a container": lambda: collate("stack", {"a": 1}, 1),
    r"'x' is uint64 in some": lambda: collate("stack", np.ones(1, np.uint64), np.ones(1, int)),
    r"unknown mode 'padd' for 'x'.*'pad2d'": lambda: Collate({"x": "padd"}),
    r"'x' in example 1 has length 3.*largest size is 2.*truncate": lambda: collate(
        Pad([2]), [1], [1, 2, 3]
    ),
    r"'x' in examples 0 to 1 together has length 3": lambda: collate(Concat(2), [1], [1, 2]),
    r"only axes \(0,\) may differ": lambda: collate("pad", np.ones((1, 2)), np.ones((1, 3))),
    r"does not have the axes \(0, 1\)": lambda: collate("pad2d", [1]),
    r"3 examples.*2 equal groups.*pad_last": lambda: collate(Concat(groups=2), [1], [1], [1]),
    r"adds 'x_length'": lambda: Collate({"x": "pad"})([{"x": [1], "x_length": 1}]),
    r"Make each example a dict": lambda: Collate({0: "pad"})([([1], 2)]),
    r"batch\['x'\] was joined by Concat\(groups=1\).*groups=2": lambda: prefetch.shard(
        jax.tree.map(lambda x: (x * 2).astype(float), collate("concat", [1], [2, 3, 4])), 2
    ),
    r"pad_last=True": lambda: prefetch.pad_and_mask(collate("concat", [1], [2]), 4),
    r"no examples": lambda: Collate()([]),
    r"contains itself": lambda: Collate()([looped()]),
    r"truncate=True needs sizes": lambda: Pad(truncate=True),
    r"sizes must be at least 1": lambda: Concat([0]),
    r"fill must be a number": lambda: Pad(fill="edge"),
    r"Collate\(\)\(examples\)": lambda: Collate([1, 2]),
}


@pytest.mark.parametrize(("message", "call"), ERRORS.items(), ids=range(len(ERRORS)))
def test_errors_name_the_field_the_examples_and_the_remedy(message, call):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize(
    ("one", "other"),
    list(itertools.permutations([(), (0,), (1,), (0, 3), (3,), (1, 3), (5000,), (1, 5000)], 2)),
)
def test_shapes_that_differ_are_never_broadcast(one, other):
    with pytest.raises(ValueError, match="in example 2, so it cannot be stacked"):
        Collate()([np.ones(one), np.ones(one), np.ones(other)])


def test_committed_keys_are_collated_under_a_mesh():
    keys = [jax.device_put(jax.random.key(i), jax.devices()[0]) for i in range(2)]
    with jax.set_mesh(support.mesh()):
        assert prefetch.Collate()(keys).shape == (2,)


@pytest.mark.parametrize("dtype", [np.uint8, ">i4", jnp.bfloat16, jnp.float8_e5m2, bool, complex])
@pytest.mark.parametrize(
    "view", [lambda x: x, np.transpose, lambda x: x[::2], lambda x: x[0, 0, ...]]
)
def test_small_examples_of_any_dtype_and_strides_are_stacked(dtype, view):
    examples = [view(np.arange(i, i + 6).reshape(3, 2).astype(dtype)) for i in range(3)]
    batch = Collate()(examples)
    assert batch.tolist() == np.stack(examples).tolist()
    assert batch.dtype.name == np.dtype(dtype).name and batch.flags.writeable


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: [x], lambda x: np.array([x]), np.array])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_float_in_one_example_does_not_round_an_integer_in_another(wrap, sign):
    with pytest.raises(ValueError, match=f"'x'.*round {sign * (2**53 + 1)}"):
        Collate()([{"x": wrap(sign * (2**53 + 1))}, {"x": wrap(0.5)}])
    assert Collate()([wrap(2**53), wrap(1e300)]).ravel().tolist() == [2**53, 1e300]
