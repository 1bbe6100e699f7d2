import json
import logging
import weakref

import pytest

from prefetch import DataLoader, Pipeline
from prefetch._state import history
from tests import support
from tests.runtime.support import Item, fail
from tests.stages.support import holders, run_for
from tests.support import Boom, Tracked, read


@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_skips_logs_and_counts_that_many(workers, caplog):
    pipeline = Pipeline([1, 0, 2, 0, 3, 0, 6]).map(lambda x: 6 // x, workers=workers, max_errors=2)
    stream, got = iter(pipeline), []
    with caplog.at_level(logging.WARNING), pytest.raises(ZeroDivisionError, match="max_errors=2"):
        got.extend(stream)
    assert got == [6, 3, 2]
    assert stream.report().stages[-1].skips == 2
    assert caplog.text.count("ZeroDivisionError") == 2


@pytest.mark.parametrize("workers", [0, 2])
def test_max_errors_covers_only_exceptions_of_its_own_function(workers):
    with pytest.raises(Boom):
        list(Pipeline(Tracked(3, fail_at=1)).map(abs, workers=workers, max_errors=9))
    with pytest.raises(SystemExit):
        list(Pipeline([SystemExit()]).map(fail, workers=workers, max_errors=9))


@pytest.mark.parametrize("workers", [0, 2])
def test_skipped_items_are_freed_without_the_cycle_collector(workers):
    items = weakref.WeakSet()

    def make(i, _=None):
        items.add(item := Item())
        return item if i % 2 else fail(Boom())

    with support.no_gc():
        list(Pipeline(range(9)).map(make, workers=workers, max_errors=9).map(id))
        list(
            DataLoader(
                range(9),
                3,
                num_workers=workers,
                processes=False,
                collate_fn=len,
                transform=make,
                max_errors=9,
            )
        )
        support.assert_threads_end()
        assert len(items) == 0


class Flaky:
    """Fails once on each of `bad`."""

    def __init__(self, *bad):
        self.bad = set(bad)

    def __call__(self, x, rng=None):
        if x in self.bad:
            self.bad.remove(x)
            raise Boom
        return x


SKIPPERS = {
    "map": lambda fn, most: Pipeline(range(60)).map(fn, max_errors=most),
    "workers": lambda fn, most: Pipeline(range(60)).map(fn, workers=2, max_errors=most),
    "flat_map": lambda fn, most: Pipeline(range(60)).flat_map(lambda x: [fn(x)], max_errors=most),
    "loader": lambda fn, most: DataLoader(range(60), None, transform=fn, max_errors=most),
    "batches": lambda fn, most: DataLoader(
        range(60), 4, num_workers=2, processes=False, collate_fn=list, transform=fn, max_errors=most
    ).flat_map(list),
}
skippers = pytest.mark.parametrize("skipper", SKIPPERS.values(), ids=SKIPPERS)


@holders
@skippers
def test_a_replay_makes_the_same_skips(hold, skipper):
    expected = read(hold(skipper(Flaky(1, 5), 9).repeat(2)))
    for position in (4, len(expected) // 2):
        head, state = run_for(hold(skipper(Flaky(1, 5), 9).repeat(2)), position)
        # The records have recovered, and the allowance is gone.
        middle, state = run_for(hold(skipper(Flaky(), 0).repeat(2)), 1, state)
        assert head + middle + read(hold(skipper(Flaky(), 1).repeat(2)).iterate(state)) == expected


@skippers
def test_a_replay_makes_no_new_skip(skipper):
    head, state = run_for(skipper(Flaky(), 9).shuffle(20), 5)
    held = min(set(range(20)) - set(head))
    with pytest.raises(Boom, match="before the state was saved.*resume again"):
        list(skipper(Flaky(held), 9).shuffle(20).iterate(state))
    rest = list(skipper(Flaky(50), 9).shuffle(20).iterate(state))
    assert sorted(head + rest) == [x for x in range(60) if x != 50]


def test_a_state_has_every_skip_that_a_replay_needs_or_is_refused(monkeypatch):
    monkeypatch.setattr(history, "MOST_EVENTS", 20)
    odd = Pipeline(range(400)).map(lambda x: x // (x % 2), max_errors=400)
    head, state = run_for(odd.shuffle(3), 150)
    assert head + list(odd.shuffle(3).iterate(state)) == list(odd.shuffle(3).iterate(epoch=0))
    with pytest.raises(ValueError, match="over 20 errors were skipped.*filter"):
        run_for(odd.shuffle(100), 1)


def test_a_state_holds_only_the_skips_that_a_replay_will_meet():
    pipeline = Pipeline(range(10**5)).map(lambda x: 1 // (x % 10), max_errors=10**5).shuffle(5)
    logging.disable(logging.WARNING)
    try:
        assert len(json.dumps(run_for(pipeline, 20_000)[1])) < 500
    finally:
        logging.disable(logging.NOTSET)
