import itertools

import numpy as np
import pytest

from prefetch import ArrayDataset, DataLoader

BAD_CALLS = {
    "must be a torch.Generator": lambda: DataLoader([1], generator=np.random.default_rng()),
    "A dataset needs": lambda: DataLoader(3),
    "batch_size must": lambda: DataLoader([1], 0),
    r"Pipeline\(dataset\).shuffle": lambda: DataLoader(itertools.count(), shuffle=True),
    "shuffle and sampler each": lambda: DataLoader([1], shuffle=True, sampler=[0]),
    "Leave batch_size out": lambda: DataLoader([1], 2, batch_sampler=[[0]]),
    "need a batch_size": lambda: DataLoader([1], batch_sampler=[[0]], pad_last=True),
    "timeout needs a thread": lambda: DataLoader([1], timeout=1),
    "prefetch_factor": lambda: DataLoader([1], prefetch_factor=0),
    "hosts must be": lambda: DataLoader([1], hosts=2),
    "without a worker_init_fn": lambda: DataLoader([1], worker_init_args=[()]),
    "each of the 2 workers": lambda: DataLoader(
        [1], num_workers=2, worker_init_fn=print, worker_init_args=[()]
    ),
    "Pass worker_recv_fn": lambda: DataLoader([1]).send_to_worker(1),
    r"dataset\[1\] has 1 rows": lambda: ArrayDataset(([1, 2], [1])),
    r"dataset\['name'\] has 1 rows": lambda: ArrayDataset({"x": [1, 2], "name": ["a"]}),
}


@pytest.mark.parametrize(("message", "call"), BAD_CALLS.items(), ids=BAD_CALLS)
def test_a_bad_argument_fails_at_the_call(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
