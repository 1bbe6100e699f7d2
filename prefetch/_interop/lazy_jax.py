"""JAX, for modules that must not import it. Until it is loaded, nothing is one of its types."""

import importlib
import sys
from typing import Any


def module() -> Any:
    """`jax`, imported if need be."""
    return importlib.import_module("jax")


def is_array(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def is_key(value: Any) -> bool:
    """Whether `value` is an array of typed PRNG keys, which has no NumPy form."""
    if not is_array(value):
        return False
    dtypes = module().dtypes
    return bool(dtypes.issubdtype(value.dtype, dtypes.prng_key))


def is_container(value: object) -> bool:
    """Whether JAX looks inside `value`."""
    tree_util = getattr(sys.modules.get("jax"), "tree_util", None)
    return tree_util is not None and not tree_util.all_leaves([value])
