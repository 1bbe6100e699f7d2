import dataclasses
import itertools
import tracemalloc
from typing import Any, NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import prefetch
from prefetch import Collate, Concat, Pad, Pipeline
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


def collate(mode, *values):
    return Collate({"x": mode})([{"x": value} for value in values])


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


def test_pad():
    assert plain(collate(Pad([2, 4], fill=-1, mask=True), [1, 2, 3], (4,))) == {
        "x": [[1, 2, 3, -1], [4, -1, -1, -1]],
        "x_length": [3, 1],
        "x_mask": [[True, True, True, False], [True, False, False, False]],
    }
    cut = collate(Pad(2, truncate=True), [1, 2, 3], [4])
    assert plain(cut) == {"x": [[1, 2], [4, 0]], "x_length": [2, 1]}


def test_padding_on_several_axes():
    batch = collate("pad2d", np.ones((1, 3)), np.ones((2, 1)))
    assert plain(batch["x"]) == [[[1, 1, 1], [0, 0, 0]], [[1, 0, 0], [1, 0, 0]]]
    assert plain(batch["x_length"]) == [[1, 3], [2, 1]]
    images = np.ones((3, 4, 2)), np.ones((3, 1, 5))
    assert collate("padimage", *images)["x"].shape == (2, 3, 4, 5)
    batch = collate(Pad([4, 8], axes=(1, -1), mask=True), *images)
    assert batch["x"].shape == (2, 3, 4, 8) and (batch["x"][:, 0] == batch["x_mask"]).all()


def test_dotted_keys_and_keys_that_the_examples_lack():
    batch = Collate({"a.b": "concat", "absent": "pad"})([{"a": {"b": [1, 2]}}, {"a": {"b": [3]}}])
    assert plain(batch) == {"a": {"b": [1, 2, 3], "b_length": [2, 1]}}


@hypothesis.given(st.sampled_from([1, 2, 4]), st.booleans(), st.data())
def test_each_group_of_a_concat_holds_its_own_examples(groups, sized, data):
    values = data.draw(st.lists(st.lists(st.integers(1, 9), max_size=4), min_size=4, max_size=4))
    sizes = [4, 16] if sized or groups == 1 else None
    batch = prefetch.shard(collate(Concat(sizes, groups=groups, fill=99), *values), groups)
    assert sizes is None or batch["x"].shape[1] in sizes
    sums = np.zeros((groups, 4 // groups + 1))
    np.add.at(sums, (np.arange(groups)[:, None], batch["x_segment_ids"]), batch["x"])
    assert sums[:, :-1].ravel().tolist() == [sum(value) for value in values]
    assert batch["x_length"].ravel().tolist() == [len(value) for value in values]


def test_jax_takes_a_concat_and_drops_its_padding():
    batch = collate(Concat([8], fill=99), [1, 2], [], [3])
    total = jax.jit(lambda b: jax.ops.segment_sum(b["x"], b["x_segment_ids"], 3))
    assert plain(total(batch)) == [3, 0, 3]
    assert type(batch["x"].max()) is np.int64
    assert plain(prefetch.pad_and_mask(batch, 3)["mask"]) == [1, 1, 1]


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
    r"'x' the unknown mode 'padd'.*'pad2d'": lambda: Collate({"x": "padd"}),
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
