"""`"auto"`, first on a simulated clock."""

import random
import threading
import time

import numpy as np
import pytest

from prefetch import DataLoader, Pipeline
from prefetch._workers import self_sizing
from prefetch._workers.sizing import FIRST, MOST, Sizer, Totals
from tests import support
from tests.light import Computed
from tests.support import read

# Parts a second, for a number of threads.
WORK = {
    "slow reads": lambda n: n / 0.02,
    "reads from a server with a limit": lambda n: min(n, 20) / 0.02,
    "decoding on 16 cores": lambda n: 250 * min(n, 16) * 0.995**n,
    "decoding that partly holds the GIL": lambda n: 270 * n / (1 + (n / 7) ** 2),
    "decoding on 2 cores": lambda n: 250 * min(n, 2) * max(0.6, 0.98**n),
    "holds the GIL": lambda n: 4000 * (1 if n == 1 else 0.8),
    "fights for the GIL": lambda n: 3250 / n**0.55,
}


class Simulation:
    def __init__(self, seed=0):
        self.sizer = Sizer()
        self.noise = random.Random(seed)
        self.seconds = self.parts = self.busy = 0.0
        self.sizes = []

    def run(self, rate, seconds, demand=float("inf")):
        """The mean rate, as a share of the best fixed size's."""
        before = self.parts
        for tick in range(round(seconds * 100)):
            if tick % 10 == 0:
                luck = self.noise.gauss(1, 0.03)
            size = self.sizer.size
            done = min(demand, rate(size) * luck)
            self.seconds += 0.01
            self.parts += 0.01 * done
            self.busy += 0.01 * size * done / (rate(size) * luck)
            self.sizer.observe(Totals(self.seconds, int(self.parts), self.busy))
            self.sizes.append(size)
        return (self.parts - before) / seconds / min(demand, max(map(rate, range(1, MOST + 1))))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("rate", WORK.values(), ids=WORK)
def test_it_comes_close_to_the_best_size_in_a_few_seconds_and_stays(rate, seed):
    simulation = Simulation(seed)
    simulation.run(rate, 4)
    assert simulation.run(rate, 30) > 0.85
    assert 1 <= min(simulation.sizes) <= max(simulation.sizes) <= MOST


@pytest.mark.parametrize("after", WORK.values(), ids=WORK)
@pytest.mark.parametrize("before", WORK.values(), ids=WORK)
def test_it_follows_a_change(before, after):
    simulation = Simulation()
    simulation.run(before, 20)
    simulation.run(after, 6)
    assert simulation.run(after, 20) > 0.85


def test_a_pause_of_the_callers_does_not_shrink_the_pool():
    simulation = Simulation()
    simulation.run(WORK["slow reads"], 10)
    for _ in range(20):
        simulation.seconds += 5
        assert simulation.run(WORK["slow reads"], 1.3) > 0.8


def test_a_caller_that_takes_little_gets_few_threads_and_all_that_it_asks_for():
    simulation = Simulation()
    simulation.run(WORK["slow reads"], 10)
    assert simulation.sizer.best > 64
    simulation.run(WORK["slow reads"], 30, demand=300)
    assert simulation.run(WORK["slow reads"], 30, demand=300) > 0.95
    assert max(simulation.sizes[-3000:]) <= 16


def test_real_threads_grow_for_slow_reads_and_the_next_epoch_starts_from_there():
    def read_slowly(i):
        time.sleep(0.01)
        return i, local.worker

    local = threading.local()
    loader = DataLoader(
        Computed(10**6, read_slowly),
        50,
        num_workers="auto",
        worker_init_fn=lambda worker: setattr(local, "worker", worker),
    )
    with iter(loader) as stream:
        for step, (indices, workers) in enumerate(stream):
            assert indices.tolist() == list(range(50 * step, 50 * step + 50))
            if size_of(stream) >= 16 and workers.max() >= 8:
                break
    with iter(loader) as stream:
        next(stream)
        assert size_of(stream) >= 16


def size_of(stream):
    return max(stage.workers for stage in stream.report().stages)


def test_a_pool_that_shrinks_and_grows_all_the_time_loses_and_repeats_nothing(monkeypatch):
    def observe(sizer, now):
        sizer.size = sizer.best = sizes.choice([1, 2, 3, 9])

    sizes = random.Random(0)
    monkeypatch.setattr(Sizer, "observe", observe)
    monkeypatch.setattr(self_sizing, "_LOOK_SECONDS", 0)
    numbers = Pipeline(range(3000))
    assert list(numbers.map(abs, workers="auto")) == list(range(3000))
    assert list(numbers.flat_map(lambda i: [i], workers="auto")) == list(range(3000))
    assert read(DataLoader(range(3000), 7, num_workers="auto")) == read(numbers.batch(7))


def test_an_error_in_starting_a_later_thread_is_not_lost():
    dataset = Computed(10**6, lambda i: time.sleep(0.005) or i)
    loader = DataLoader(dataset, None, num_workers="auto", worker_init_fn=lambda w: 1 / (w - 5))
    with pytest.raises(ZeroDivisionError):
        list(loader)


def test_large_results_limit_how_far_a_growing_pool_reads_ahead(monkeypatch):
    def make(i):
        made.append(i)
        return np.broadcast_to(np.uint8(0), 2**26)

    made = []
    monkeypatch.setattr(Sizer, "observe", lambda sizer, now: setattr(sizer, "size", MOST))
    with iter(Pipeline(range(10**6)).map(make, workers="auto")) as stream:
        next(stream)
        support.wait_until_resting()
    assert len(made) <= 1 + 8 * FIRST
