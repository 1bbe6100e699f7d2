import tracemalloc

import jax
import numpy as np
import pytest

from prefetch import ArrayDataset, Collate, Concat, DataLoader, Pad, Pipeline, pad_and_mask

HUGE = 10**12
EXAMPLES = Pipeline([{"x": [1, 2]}, {"x": [3, 4]}])
LARGE = ArrayDataset({"x": np.zeros((2, 2**20), np.uint8)})
TOO_LARGE = {
    "stack": lambda: EXAMPLES.batch(2, pad_last=True).stack(HUGE),
    r"stack\(1000000000\)": lambda: (
        DataLoader(LARGE, 2, pad_last=True)
        .stack(10**9)
        .prefetch_to_device(sharding=jax.devices()[0])
    ),
    "'x'.*padded to shape": lambda: EXAMPLES.batch(2, collate_fn=Collate({"x": Pad(HUGE)})),
    "padded to shape": lambda: EXAMPLES.batch(2, collate_fn=Collate({"x": Concat(HUGE)})),
    "pack": lambda: EXAMPLES.pack(HUGE),
    "chunk": lambda: EXAMPLES.chunk(10**30),
    "Padding a batch": lambda: EXAMPLES.batch(2).pad_and_mask(HUGE),
    "Padding": lambda: pad_and_mask(np.zeros((1, 0)), HUGE),
    "pad_last": lambda: EXAMPLES.batch(HUGE, pad_last=True),
    "for pad_last": lambda: DataLoader(range(3), HUGE, pad_last=True),
    "examples, for pad_last": lambda: DataLoader(LARGE, HUGE, pad_last=True),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_size_that_cannot_fit_is_refused_by_name_and_in_little_memory(name):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}.* would take [0-9,]+ GiB"):
            list(TOO_LARGE[name]())
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_a_huge_size_that_is_never_used_does_no_harm():
    assert pad_and_mask({"x": [1]}, [2, HUGE])["x"].tolist() == [1, 0]
    collate = Collate({"x": Pad([2, HUGE], truncate=True)})
    assert [batch["x"].shape for batch in EXAMPLES.batch(10**30, collate_fn=collate)] == [(2, 2)]
