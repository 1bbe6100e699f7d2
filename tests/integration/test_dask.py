import os
import random
import signal
import time

import distributed
import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from tests.light import Computed
from tests.support import read

pytestmark = pytest.mark.subprocess

ON_LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


@pytest.fixture(scope="module")
def client():
    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=3, **ON_LOOPBACK)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


def test_workers_with_several_threads_give_the_same_batches_though_one_is_killed(client):
    def record(i):
        first = random.random()
        time.sleep(0.001)  # Lets another thread in, if tasks did not take turns.
        return i, first, np.random.rand(), np.full(5000, i)

    options = {"shuffle": True, "seed": 1, "num_workers": 6}
    expected = read(DataLoader(Computed(160, record), 4, **options, processes=True))
    stream = iter(DataLoader(Computed(160, record), 4, **options, executor=client.get_executor()))
    head = read(stream, 10)
    os.kill(min(client.run(os.getpid).values()), signal.SIGKILL)
    assert head + read(stream) == expected


def test_equal_items_are_each_run_and_results_can_be_changed(client):
    items = Pipeline([0] * 6).map(
        lambda _: np.random.rand(10_000), workers=6, executor=client.get_executor()
    )
    results = list(items)
    assert len({x[0] for x in results}) == 6 and all(x.flags.writeable for x in results)


def test_a_cluster_of_threads_in_this_process_is_refused():
    cluster = distributed.LocalCluster(n_workers=1, processes=False, protocol="tcp", **ON_LOOPBACK)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        with pytest.raises(ValueError, match="in this process"):
            list(Pipeline([0]).map(abs, executor=client.get_executor()))
