"""Settings and reused arrays: two ways for a thread to change the data in silence."""

import collections
import dataclasses
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import DataLoader, Pipeline, prefetch_to_device, py_prefetch
from tests import support
from tests.support import DEVICES, read

SETTINGS = {
    "device": pytest.param(
        lambda: jax.default_device(jax.devices()[3]),
        lambda: jnp.ones(1).device.id,
        marks=pytest.mark.eight_devices,
    ),
    "x64": (lambda: jax.enable_x64(True), lambda: str(jnp.ones(1).dtype)),
    "mesh": (lambda: jax.set_mesh(support.mesh()), lambda: jax.sharding.get_mesh().size),
    "prng": (lambda: jax.default_prng_impl("rbg"), lambda: str(jax.random.key(0).dtype)),
    "partitionable": (
        lambda: jax.threefry_partitionable(False),
        lambda: int(jax.random.bits(jax.random.key(0), (4,))[1]),
    ),
    "promotion": (
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: str(jax.config.jax_numpy_dtype_promotion),
    ),
}
PLACES = {
    "factory": lambda probe: py_prefetch(lambda: [probe()]),
    "nested": lambda probe: py_prefetch(py_prefetch(lambda: [probe()])),
    "worker": lambda probe: iter(Pipeline([0]).map(lambda _: probe(), workers=2)),
    "caller": lambda probe: iter(Pipeline([0]).map(lambda _: probe())),
    "loader": lambda probe: iter(DataLoader([0], num_workers=1, collate_fn=lambda _: probe())),
}


@pytest.mark.parametrize(("setting", "probe"), SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("build", PLACES.values(), ids=PLACES)
def test_jax_settings_are_those_of_the_streams_making(setting, probe, build):
    usual, made_outside = probe(), build(probe)
    with setting():
        special, made_inside = probe(), build(probe)
        assert list(made_outside) == [usual]
    assert list(made_inside) == [special] != [usual]
    assert probe() == usual


def test_the_transfer_guard_stays_with_the_step():
    with jax.transfer_guard("disallow_explicit"):
        (batch,) = prefetch_to_device([np.ones(DEVICES)])
    assert read([batch]) == [[1] * DEVICES]


def test_a_stream_can_be_read_while_tracing():
    stream = py_prefetch([np.ones(3)])
    assert jax.eval_shape(lambda: jnp.sum(next(stream))).shape == ()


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


def test_placing_on_demand_keeps_its_dtype_when_the_setting_ends():
    with jax.enable_x64(True):
        stream = prefetch_to_device([np.ones(DEVICES)] * 2, size=0)
        assert next(stream).dtype == np.float64
    assert next(stream).dtype == np.float64
