import contextlib

import jax
import numpy as np
import pytest

import prefetch
from prefetch import to_device
from tests import recording_client, support
from tests.support import DEVICES, plain


class OnGpu:
    """Stands in for a CuPy array, with its bytes in host memory that JAX on CPU would share."""

    def __init__(self, array, kind=2, kind_of_clones=None):
        self.kind = kind
        self.kind_of_clones = kind_of_clones
        self.is_current = False
        self.array = support.aligned(array.shape, array.dtype)
        self.array[...] = array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype
        self.min, self.max = self.array.min, self.array.max
        self.downloads = 0

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack_device__(self):
        return (self.kind, 0)

    @property
    @contextlib.contextmanager
    def device(self):
        self.is_current = True
        yield
        self.is_current = False

    def astype(self, dtype, order):
        assert self.is_current
        clone = self.array.astype(dtype, order)
        return OnGpu(clone, self.kind_of_clones) if self.kind_of_clones else clone

    def get(self):
        self.downloads += 1
        return self.array.copy()


@pytest.mark.parametrize("backend", ["gpu", "cpu"])
def test_an_array_on_a_gpu_goes_by_dlpack_if_jax_is_there_too(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    original = OnGpu(np.arange(DEVICES * 64).reshape(DEVICES, 64))
    placed = to_device({"x": original})["x"]
    original.array[...] = 2**40
    assert placed.dtype == np.int32 and plain(placed.ravel()) == list(range(DEVICES * 64))
    assert original.downloads == (backend == "cpu")
    with pytest.raises(ValueError, match=r"batch\['x'\] is int64 and holds 1099511627776"):
        to_device({"x": original})
    assert plain(prefetch.pad_and_mask(OnGpu(np.ones(1)), 2)[0]) == [1, 0]


CHAINS = {
    "mesh": lambda source: source,
    "shard": lambda source: source.shard(1),
    "pad": lambda source: source.pad_and_mask(DEVICES),
    "stack": lambda source: source.stack(1),
}


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_no_kernel_reads_memory_that_its_library_may_reuse(chain, monkeypatch):
    recording_client.recycle_imports(monkeypatch)
    monkeypatch.setattr("prefetch._devices.transfer._on_accelerator", lambda _: True)
    source = prefetch.Pipeline([{"x": OnGpu(np.arange(DEVICES))}])
    with jax.set_mesh(support.mesh()):
        (batch,) = chain(source).prefetch_to_device(sharding=jax.P())
    assert np.ravel(batch["x"]).tolist() == list(range(DEVICES))


@pytest.mark.parametrize("chain", CHAINS.values(), ids=CHAINS)
def test_on_host_keeps_the_dtype_of_an_array_from_a_gpu(chain, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    source = prefetch.Pipeline([{"x": OnGpu(np.full(DEVICES, 0.1))}])
    (batch,) = chain(source).prefetch_to_device(sharding=jax.devices()[0], on_host="x")
    assert np.ravel(batch["x"]).tolist() == [0.1] * DEVICES


def test_float64_on_a_gpu_is_checked_as_on_the_host(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    ordinary, large = OnGpu(np.full(DEVICES, 0.5)), OnGpu(np.full(DEVICES, 2.0**40))
    assert plain(to_device([ordinary, large])) == [[0.5] * DEVICES, [2**40] * DEVICES]
    assert ordinary.downloads == 0
    with pytest.raises(ValueError, match=r"batch\['t'\] is float64"):
        to_device({"t": OnGpu(np.full(DEVICES, 1.7e9 + 1))})


@pytest.mark.parametrize("kind", [2, 13])
def test_managed_memory_which_jax_refuses_goes_through_the_host(kind, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    original = OnGpu(np.arange(DEVICES), kind, kind_of_clones=13)
    assert plain(to_device(original)) == list(range(DEVICES))
