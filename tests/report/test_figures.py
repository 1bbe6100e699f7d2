import dataclasses
import itertools
import time

import pytest

from prefetch import DataLoader, Pipeline
from tests.report.support import SOURCE, augment, decode, judge
from tests.support import Tracked


def test_time_is_weighed_by_how_many_items_a_batch_needs_but_not_by_read_ahead():
    own = {"map(decode)": 1, "map(augment)": 5}
    batched = SOURCE.map(decode).batch(32).map(augment)
    assert judge(batched, own, items={"map(decode)": 32_000}).bottleneck == "map(decode)"
    ahead = SOURCE.map(decode).prefetch(10**6).map(augment)
    assert judge(ahead, own, items={"map(decode)": 32_000}).bottleneck == "map(augment)"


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


def test_a_workers_time_is_measured(spend):
    stream = iter(Pipeline(range(9)).map(lambda x: spend(3, x), workers=1))
    list(stream)
    assert stream.report().stages[-1].seconds_per_item == 3


def test_a_loaders_time_is_split_and_its_slowest_part_is_named():
    def slow(example, rng):
        time.sleep(0.005)
        return example

    stream = iter(DataLoader(range(64), 4, num_workers=1, processes=False, transform=slow))
    list(stream)
    report = stream.report()
    _, load, last = report.stages
    assert set(load.parts) == {"read", "transform", "collate"} and "  collate" in str(report)
    assert report.metrics()[f"{load.name}/transform_seconds_per_item"] >= 0.015
    assert "of its time in the transform" in report.advice
    assert load.fill < 0.75 and last.fill < 0.75
