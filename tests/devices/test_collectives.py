"""On one host. tests/host_program.py has the checks on several."""

import jax
import numpy as np

from prefetch import gather_rows, pad_and_mask, shard, to_device
from tests.support import plain


def test_on_one_host_it_gives_the_real_rows():
    batch = to_device(shard(pad_and_mask({"y": np.arange(3), "name": list("abc")}, 8)))
    with jax.transfer_guard_host_to_device("disallow"):
        rows = gather_rows(batch, batch["mask"])
    assert plain(rows) == {"y": [0, 1, 2], "name": list("abc"), "mask": [1] * 3}
