import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import Collate


@pytest.mark.parametrize("dtype", [np.uint8, ">i4", jnp.bfloat16, jnp.float8_e5m2, bool, complex])
@pytest.mark.parametrize(
    "view", [lambda x: x, np.transpose, lambda x: x[::2], lambda x: x[0, 0, ...]]
)
def test_small_examples_of_any_dtype_and_strides_are_stacked(dtype, view):
    examples = [view(np.arange(i, i + 6).reshape(3, 2).astype(dtype)) for i in range(3)]
    batch = Collate()(examples)
    assert batch.tolist() == np.stack(examples).tolist()
    assert batch.dtype.name == np.dtype(dtype).name and batch.flags.writeable
