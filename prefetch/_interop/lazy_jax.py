"""JAX's types, dtypes and meshes, for modules that must not import it.

Before JAX is imported, no value can be one of its types.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from prefetch._interop import narrowing
from prefetch._types import AnyArray, DType


def module() -> Any:
    """`jax`, imported if need be."""
    return importlib.import_module("jax")


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_key(value: Any) -> bool:
    """Whether `value` is an array of typed PRNG keys, which has no NumPy form."""
    return is_array(value) and module().dtypes.issubdtype(value.dtype, module().dtypes.prng_key)


def is_container(value: object) -> bool:
    """Whether JAX looks inside `value`."""
    tree_util = getattr(sys.modules.get("jax"), "tree_util", None)
    return tree_util is not None and not tree_util.all_leaves([value])


def jax_dtype(dtype: DType) -> DType:
    narrowed: DType = module().dtypes.canonicalize_dtype(dtype.newbyteorder("="))
    return np.dtype(narrowed)


def in_place(fn: Callable[..., AnyArray], *arrays: AnyArray) -> AnyArray:
    """`fn(*arrays)`, on the devices that hold them, or on the host if none does."""
    if not any(map(is_array, arrays)):
        return fn(*arrays)
    jax = module()
    for array in arrays:
        if isinstance(array, np.ndarray):
            narrowing.check("A NumPy array beside JAX arrays", array, jax_dtype(array.dtype))
    with jax.transfer_guard("allow"):
        if _is_tracing():
            return fn(*arrays)
        with without_mesh():
            explicit = next((x for x in arrays if _has_explicit_axes(x)), None)
            if explicit is None:
                return fn(*arrays)
            # On an Explicit axis, JAX refuses to choose the sharding of the result.
            result = fn(*map(_with_auto_axes, arrays))
            return jax.device_put(result, _sharding_for(result, explicit))


def map_shards(fn: Callable[[AnyArray], AnyArray], array: AnyArray) -> AnyArray:
    """Applies `fn` to each local shard on its own device, so other hosts need not take part."""
    jax = module()
    with jax.transfer_guard("allow"), without_mesh():
        shards = [fn(shard.data) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def through_key_data(fn: Callable[[AnyArray], AnyArray], array: AnyArray) -> AnyArray:
    """`fn(array)`. Of typed PRNG keys `fn` gets the data, and its result becomes keys again."""
    if not is_key(array):
        return fn(array)
    jax = module()
    with jax.transfer_guard("allow"):
        data = fn(jax.random.key_data(array))
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))


def spans_hosts(array: Any) -> bool:
    return is_array(array) and not array.is_fully_addressable


def without_mesh() -> contextlib.AbstractContextManager[Any]:
    """Under a mesh, JAX refuses to compute on an array that lies on other devices."""
    jax = module()
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    no_mesh = jax.sharding.Mesh(np.empty((), object), ())
    return jax.set_mesh(no_mesh)  # type: ignore[no-any-return]


def _is_tracing() -> bool:
    """Inside `jit`, the mesh can be neither read nor set."""
    try:
        module().sharding.get_mesh()
    except ValueError:
        return True
    return False


def _has_explicit_axes(array: AnyArray) -> bool:
    jax = module()
    if not is_array(array) or isinstance(array, jax.core.Tracer):
        return False
    return isinstance(array.sharding, jax.NamedSharding) and bool(array.sharding.mesh.explicit_axes)


def _with_auto_axes(array: AnyArray) -> AnyArray:
    if not _has_explicit_axes(array):
        return array
    jax = module()
    mesh = array.sharding.mesh
    auto = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
    return jax.device_put(array, array.sharding.update(mesh=auto))


def _sharding_for(result: AnyArray, original: AnyArray) -> Any:
    """The original's if that fits, and otherwise the result's own on the original's mesh."""
    if result.ndim == original.ndim:
        with contextlib.suppress(ValueError):  # Its devices cannot share the result equally.
            original.sharding.shard_shape(result.shape)
            return original.sharding
    spec = getattr(result.sharding, "spec", module().P())
    return original.sharding.update(spec=spec)
