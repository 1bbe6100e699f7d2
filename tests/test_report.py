"""The report. Its judgement is tested on counters that are set, so that nothing here is timed."""

import dataclasses
import gzip
import itertools
import threading

import jax
import pytest

from prefetch import DataLoader, Pipeline, _interpreter, py_prefetch
from prefetch._report import advice as advising
from prefetch._report import figures
from prefetch._runtime.epochs import stage_of
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Place, Run
from prefetch._runtime.stage import RunLayout
from tests import support
from tests.support import Tracked, read


def decode(x):
    return x


def augment(x):
    return x


SOURCE = Pipeline([])


def judge(pipeline, own, *, step=0.0, waited=1.0, cpu=0.0, items=None):
    """The report after 1000 items, where `own` gives stages' own milliseconds for one."""

    def fill_in(meter):
        below = sum(fill_in(each) for each in meter.inputs)
        meter.items = meter.takes = (items or {}).get(meter.name, 1000)
        seconds = own.get(meter.name, 0) * meter.items / 1000
        meter.work = seconds if meter.workers else 0
        meter.cpu = meter.work * cpu
        meter.seconds = 0 if meter.buffer else below + seconds
        return meter.seconds

    (meter,) = RunLayout(stage_of(pipeline), Run(), Place()).root.meter.inputs
    fill_in(meter)
    counts = {each: each.counts() for each in meter.walk()}
    return figures.build(meter, figures.Period({}, {}, counts, waited, waited + step))


def test_a_serial_stage_is_named_before_a_slower_one_on_many_workers():
    pipeline = SOURCE.map(decode).map(augment, workers=8).prefetch()
    verdict = judge(pipeline, {"map(decode)": 8, "map(augment)": 16})
    assert verdict.bottleneck == "map(decode)" and "workers=2" in verdict.advice
    assert [s.seconds_per_item for s in verdict.stages] == pytest.approx([0, 0.008, 0.016, 0])
    verdict = judge(pipeline, {"map(decode)": 1, "map(augment)": 16})
    assert verdict.bottleneck == "map(augment)" and "workers=16" in verdict.advice


def test_time_is_weighed_by_how_many_items_a_batch_needs_but_not_by_read_ahead():
    own = {"map(decode)": 1, "map(augment)": 5}
    batched = SOURCE.map(decode).batch(32).map(augment)
    assert judge(batched, own, items={"map(decode)": 32_000}).bottleneck == "map(decode)"
    ahead = SOURCE.map(decode).prefetch(10**6).map(augment)
    assert judge(ahead, own, items={"map(decode)": 32_000}).bottleneck == "map(augment)"


def test_no_stage_is_named_when_the_caller_is_the_slow_side():
    verdict = judge(SOURCE.map(decode).prefetch(), {"map(decode)": 5}, step=10, waited=0.01)
    assert verdict.bottleneck is None and "keeps up" in verdict.advice
    verdict = judge(SOURCE.map(decode), {"map(decode)": 1}, step=10, waited=1)
    assert verdict.bottleneck is None and "prefetch() as the last" in verdict.advice
    verdict = judge(SOURCE.map(decode).prefetch(), {"map(decode)": 1}, step=10, waited=1)
    assert verdict.bottleneck is None and "larger buffer" in verdict.advice


def test_the_advice_fits_the_stage():
    both = {"source(list)": 5, "filter(decode)": 4}
    assert "prefetch() after source(list)" in judge(SOURCE.filter(decode).prefetch(), both).advice
    assert "map(fn, workers=" in judge(SOURCE.prefetch(), both).advice
    assert "num_workers=2" in judge(DataLoader([1]), {"load(list)": 5}).advice


@pytest.mark.parametrize(
    ("cores", "gil", "cpu", "advice"),
    [
        (8, True, 0.25, "contending for the GIL. Do that work with processes=True"),
        (8, False, 0.25, "workers=8"),
        (8, True, 0.01, "workers=8"),
        (8, True, 1.0, "workers=8"),
        (2, True, 0.5, "fill every core"),
    ],
)
def test_workers_that_cannot_run_at_once_are_not_told_to_multiply(
    cores, gil, cpu, advice, monkeypatch
):
    monkeypatch.setattr(advising, "usable_cores", lambda: cores)
    monkeypatch.setattr(_interpreter, "has_gil", lambda: gil)
    assert advice in judge(SOURCE.map(decode, workers=4), {"map(decode)": 9}, cpu=cpu).advice


@pytest.fixture
def spend(monkeypatch):
    """A clock that moves only when told to."""
    now = [1.0]
    for module in (
        "_runtime.meter",
        "_runtime.scope",
        "_runtime.reader",
        "_workers.thread_workers",
    ):
        monkeypatch.setattr(f"prefetch.{module}.clock", lambda: now[0])

    def spend(seconds, value=None):
        now[0] += seconds
        return value

    return spend


def test_own_time_and_waiting_are_measured_without_start_up(spend):
    source = Tracked(99, make=lambda i: spend(1 if i else 500, i))
    stream = iter(Pipeline(source).map(lambda x: spend(3, x)).batch(2))
    for compiling in [900] + [2] * 9:
        next(stream)
        spend(compiling)
    verdict = stream.report()
    assert verdict.wait_fraction == 0.8 and verdict.bottleneck == "map(<lambda>)"
    assert [(s.items, s.seconds_per_item) for s in verdict.stages] == [(20, 1), (20, 3), (10, 0)]
    stream.close()
    spend(1000)
    assert stream.report() == verdict
    with pytest.raises(dataclasses.FrozenInstanceError):
        verdict.bottleneck = None


def test_a_report_since_an_earlier_one_sees_a_slowdown(spend):
    cost = [0.01]
    stream = iter(Pipeline(itertools.count).map(lambda x: spend(cost[0], x), name="decode"))

    def train(steps):
        for _ in range(steps):
            spend(1, next(stream))

    train(1000)
    earlier = stream.report()
    cost[0] = 4
    train(10)
    recent = stream.report(since=earlier)
    assert stream.report().wait_fraction < 0.05
    assert recent.wait_fraction == pytest.approx(0.8) and recent.bottleneck == "decode"
    assert recent.metrics() == pytest.approx(
        {
            "wait_fraction": 0.8,
            **{f"source(count)/{k}": 0 for k in ("seconds_per_item", "workers", "skips")},
            "source(count)/items": 10,
            "decode/items": 10,
            "decode/seconds_per_item": 4,
            "decode/workers": 0,
            "decode/skips": 0,
        }
    )
    with pytest.raises(ValueError, match="same stream"):
        stream.report(since=iter(SOURCE).report())


def test_stages_take_names_and_those_with_one_name_are_told_apart():
    source = Pipeline([1, 0], name="files").filter(str, name="all").flat_map(range, name="lines")
    stream = iter(source.map(decode).map(decode).random_map(lambda x, _: 1 // x, name="invert"))
    names = [stage.name for stage in stream.report().stages]
    assert names == ["files", "all", "lines", "map(decode)", "map(decode) #2", "invert"]
    with pytest.raises(ZeroDivisionError, match="invert"):
        next(stream)
    for failing in (
        Pipeline(lambda: 1 / 0, name="mine"),
        Pipeline([0]).filter(lambda x: 1 / x, name="mine"),
        Pipeline([0]).flat_map(lambda x: 1 / x, name="mine"),
        Pipeline([0]).map(lambda x: 1 / x, workers=1, name="mine"),
    ):
        with pytest.raises(ZeroDivisionError, match="Raised in mine"):
            list(failing)


def test_the_advice_knows_of_transfers_caches_and_pools_that_size_themselves():
    assert "fewer bytes" in judge(SOURCE.prefetch_to_device(), {"to_device": 5}).advice
    assert "cache()" in judge(SOURCE.prefetch(), {"source(list)": 5}).advice
    assert 'workers="auto"' in judge(SOURCE.map(decode), {"map(decode)": 5}).advice


def test_a_workers_time_is_measured(spend):
    stream = iter(Pipeline(range(9)).map(lambda x: spend(3, x), workers=1))
    list(stream)
    assert stream.report().stages[-1].seconds_per_item == 3


def test_another_thread_sees_a_wait_that_is_still_going_on(spend, gate):
    def stuck(x):
        return gate.block(x) if x == 3 else x

    stream = iter(Pipeline(range(9)).map(stuck).map(decode).prefetch(1))
    reader = threading.Thread(target=list, args=(stream,))
    reader.start()
    gate.wait_until_reached()
    support.wait_until(lambda: reader_of(stream).delivered == 3)
    support.wait_until(lambda: support.is_waiting_for_an_item(reader))
    spend(10)
    verdict = stream.report()
    gate.open()
    reader.join()
    assert (verdict.wait_fraction, verdict.bottleneck) == (1, "map(stuck)")


def test_fill_is_how_full_the_buffer_was_when_read():
    with py_prefetch(itertools.count, 4).start() as stream:
        for _ in range(3):
            support.wait_until_full(stream)
            next(stream)
        assert [stage.fill for stage in stream.report().stages] == [None, 1.0]


def test_threads_are_named_for_their_stages():
    with iter(Pipeline(itertools.count).map(decode, workers=2).prefetch()) as stream:
        next(stream)
        assert sorted(thread.name for thread in support.our_threads()) == [
            "prefetch: map(decode)",
            "prefetch: map(decode) worker 0",
            "prefetch: map(decode) worker 1",
            "prefetch: source(count)",
        ]


def test_stages_appear_in_a_profiler_trace(tmp_path):
    pipeline = Pipeline(range(16)).map(decode, workers=1).batch(8).shard().prefetch_to_device()
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        read(pipeline)
    trace = gzip.decompress(next(tmp_path.rglob("perfetto_trace.json.gz")).read_bytes()).decode()
    for name in ("source(range)", "map(decode)", "batch(8)", "to_device"):
        assert f"prefetch: {name}" in trace
