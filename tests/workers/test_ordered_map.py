from prefetch import Pipeline
from prefetch._runtime.threads import Wakeup
from tests import support
from tests.support import Tracked


def test_workers_read_a_bounded_way_ahead_and_refill_when_half_is_gone(monkeypatch):
    def wait(wakeup, *args):
        # With a ring left from earlier, a thread would seem to rest but be about to look again.
        return sleep(wakeup, *args) if wakeup.rings.empty() else wakeup.rings.get()

    sleep = Wakeup.wait
    monkeypatch.setattr(Wakeup, "wait", wait)
    source = Tracked(10**9)
    with iter(Pipeline(source).map(abs, workers=3)).start() as stream:
        for made in (24, 36, 48):
            support.wait_until(lambda made=made: source.made >= made)
            support.wait_until_resting()
            for _ in range(12):
                assert source.made == made
                next(stream)
