import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import prefetch
from prefetch import ArrayDataset, DataLoader, Pipeline, to_device
from prefetch._interop import narrowing
from tests.devices.support import MESH, TARGETS, P
from tests.support import DEVICES, plain

RNG = np.random.default_rng(0)
TIMES = 1.7e9 + np.arange(16.0)
ONE = TARGETS["device"]

LOSSY = {
    "overflow": (np.array([0.5, -1e39]), r"-1e\+39 would overflow"),
    "complex overflow": (np.array([1e39j]), "would overflow"),
    "ids": (np.array([3.0, 2.0**24 + 1]), "16777217 would become 16777216"),
    "ids with nulls": (np.array([np.nan, np.inf, -(2.0**40) - 1]), "whole number"),
    "shuffled seconds": (1.7e9 + RNG.integers(3e7, size=64), "whole number"),
    "fractions of a second": (TIMES + 0.5, "16 of its distinct values.*merge into 1"),
    "padded": (np.append(TIMES[:2] + 0.5, [0, 0, np.nan]), "merge"),
    "big-endian": (TIMES.astype(">f8"), "whole number"),
    "strided": (np.stack([TIMES, TIMES], axis=1)[:, :1], "whole number"),
}


@pytest.mark.parametrize(("values", "loss"), LOSSY.values(), ids=LOSSY)
def test_a_loss_is_an_error_that_names_the_field_and_the_remedies(values, loss):
    with pytest.raises(ValueError, match=rf"batch\['t'\] is.*{loss}.*origin.*on_host=.*astype"):
        to_device({"t": values}, sharding=ONE)
    kept = to_device({"t": values}, sharding=ONE, on_host="t")["t"]
    with jax.enable_x64():
        for exact in (kept, to_device(values, sharding=ONE)):
            assert np.array_equal(exact, values, equal_nan=True)


ORDINARY = {
    "normal": RNG.normal(size=4096),
    "nearly one": 1 + 1e-12 * RNG.normal(size=4096),
    "prices": RNG.lognormal(20, 2, 4096).round(2),
    "two close outliers": np.append(RNG.normal(size=64), [2e9 + 0.25, 2e9 + 0.5]),
    "an additive mask": np.array([0, -1e9, -1e30]),
    "days": 1.7e9 + 86400.0 * np.arange(4096),
    "not finite": np.array([np.nan, np.inf, -np.inf, 1e30]),
    "only NaN": np.full(3, np.nan),
    "tiny": np.array([1e-300, 2e-300]),
    "rounds to the largest": np.array([np.nextafter(float(np.finfo("f4").max), np.inf)]),
}


@pytest.mark.parametrize("values", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_floats_are_narrowed(values):
    assert np.array_equal(to_device(values, sharding=ONE), values.astype("f4"), equal_nan=True)


def with_x64(values):
    with jax.enable_x64():
        return jnp.asarray(values)


WIDE = np.broadcast_to(TIMES[:, None], (16, 2**14)).copy()
ROUTES = {
    "a late batch": lambda: list(
        prefetch.prefetch_to_device([np.ones(16)] * 40 + [TIMES], sharding=ONE)
    ),
    "no copy": lambda: list(prefetch.prefetch_to_device([WIDE], sharding=ONE, copy=False)),
    "strided parts": lambda: to_device(WIDE, sharding=jax.NamedSharding(MESH, P(None, "data"))),
    "a stack": lambda: list(
        DataLoader(ArrayDataset(WIDE), 8).stack(2).shard(axis=1).prefetch_to_device()
    ),
    "a stack beside a JAX array": lambda: list(Pipeline([jnp.ones(16), TIMES]).stack(2)),
    "a scalar": lambda: to_device(1.7e9 + 1, sharding=ONE),
    "a JAX array": lambda: to_device(with_x64(TIMES), sharding=ONE),
    "replicate": lambda: prefetch.replicate({"t": TIMES}),
    "pad_shard_unpad": lambda: prefetch.pad_shard_unpad(jax.pmap(abs), ())(TIMES),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_every_route_to_a_device_checks(route, monkeypatch):
    monkeypatch.setattr("prefetch._devices.transfer._on_accelerator", lambda _: True)
    with pytest.raises(ValueError, match="float64.*would become"):
        route()


@pytest.mark.parametrize("last", [2**31, 2.0**24 + 1])
def test_the_last_value_of_an_array_that_threads_share_is_checked(last):
    values = np.ones((DEVICES, 2**21 // DEVICES), type(last))
    assert plain(next(prefetch.prefetch_to_device([values]))[-1, -1]) == 1
    values[-1, -1] = last
    with pytest.raises(ValueError, match=f"{last:.0f}"):
        next(prefetch.prefetch_to_device([values]))


NEAR = st.builds(
    lambda origin, offset: origin + offset / 2,
    st.sampled_from([0, 2.0**24, -1.7e9, 2.0**63, 1e39]),
    st.integers(-4, 4),
)


@hypothesis.settings(max_examples=300)
@hypothesis.given(st.lists(NEAR, min_size=1, max_size=8))
def test_the_shortcuts_agree_with_the_rule(values):
    with np.errstate(over="ignore"):
        pairs = {(x, float(np.float32(x))) for x in values if x}
    are_whole = all(x % 1 == 0 and abs(x) < 2**63 for x, _ in pairs)
    large = {y for x, y in pairs if abs(x) > 2**24}
    kept = len(large) + sum(abs(x) <= 2**24 for x, _ in pairs)
    is_lossy = any(np.isinf(y) or (are_whole and x != y) for x, y in pairs)
    is_lossy |= 0 < 2 * kept <= len(pairs)
    try:
        narrowing.check("x", np.array(values), np.dtype("f4"))
    except ValueError:
        assert is_lossy
    else:
        assert not is_lossy
