import random
import statistics

import pytest

from prefetch._workers.sizing import MOST, Sizer, Totals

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
    def __init__(self, seed=0, spread=0.03):
        self.sizer = Sizer()
        self.spread = spread
        self.noise = random.Random(seed)
        self.seconds = self.parts = self.busy = 0.0
        self.sizes = []

    def run(self, rate, seconds, demand=float("inf")):
        """The mean rate, as a share of the best fixed size's."""
        before = self.parts
        for tick in range(round(seconds * 100)):
            if tick % 10 == 0:
                luck = self.noise.lognormvariate(0, self.spread)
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


def short_reads(n):
    """Reads of 2 ms on two cores, which more threads gain less and less from."""
    return n / 0.0021 / (1 + (n / 90) ** 2) ** 0.5


@pytest.mark.parametrize("spread", [0.03, 0.1, 0.2])
def test_on_short_reads_it_has_nine_tenths_of_the_best_rate_after_three_seconds(spread):
    shares = []
    for seed in range(40):
        simulation = Simulation(seed, spread)
        simulation.run(short_reads, 3)
        simulation.run(short_reads, 0.8)
        rates = map(short_reads, simulation.sizes[-80:])
        shares.append(statistics.mean(rates) / short_reads(MOST))
    assert statistics.mean(shares) > 0.93 and sorted(shares)[4] > 0.85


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
