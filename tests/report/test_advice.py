import re

import pytest

from prefetch import DataLoader, Pipeline, _interpreter
from prefetch._report import advice as advising
from tests.report.support import SOURCE, augment, decode, judge


def test_a_serial_stage_is_named_before_a_slower_one_on_many_workers():
    pipeline = SOURCE.map(decode).map(augment, workers=8).prefetch()
    verdict = judge(pipeline, {"map(decode)": 8, "map(augment)": 16})
    assert verdict.bottleneck == "map(decode)" and "workers=2" in verdict.advice
    assert [s.seconds_per_item for s in verdict.stages] == pytest.approx([0, 0.008, 0.016, 0])
    verdict = judge(pipeline, {"map(decode)": 1, "map(augment)": 16})
    assert verdict.bottleneck == "map(augment)" and "workers=16" in verdict.advice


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
        (8, True, 0.25, "contending for the GIL. For that work, pass processes=True"),
        (8, True, 0.4, "only 1.6 cores.*GIL"),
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
    report = judge(SOURCE.map(decode, workers=4), {"map(decode)": 9}, cpu=cpu)
    assert re.search(advice, report.advice)


@pytest.mark.parametrize(
    ("options", "cpu", "advice"),
    [
        ({}, 0, "holds the GIL.*processes=True"),
        ({"workers": 1}, 1, "holds the GIL.*processes=True"),
        ({"workers": 1}, 0.1, 'workers="auto".$'),
        ({"workers": 4, "processes": True}, 0.05, "mostly wait.*processes=False"),
        ({"workers": 4, "processes": True}, 1, "workers=8"),
    ],
)
def test_the_advice_chooses_between_threads_and_processes(options, cpu, advice, monkeypatch):
    monkeypatch.setattr(advising, "usable_cores", lambda: 8)
    monkeypatch.setattr(_interpreter, "has_gil", lambda: True)
    report = judge(SOURCE.map(decode, **options), {"map(decode)": 9}, cpu=cpu)
    assert re.search(advice, report.advice)


@pytest.mark.parametrize(("cpu", "blamed"), [(0.25, "map(decode)"), (1, "to_device")])
def test_a_thread_that_waits_for_the_gil_is_not_blamed(cpu, blamed, monkeypatch):
    monkeypatch.setattr(_interpreter, "has_gil", lambda: True)
    pipeline = SOURCE.map(decode, workers=4).prefetch_to_device()
    assert judge(pipeline, {"map(decode)": 24, "to_device": 7}, cpu=cpu).bottleneck == blamed


def test_a_stage_is_not_told_of_options_that_it_lacks(monkeypatch):
    monkeypatch.setattr(advising, "usable_cores", lambda: 8)
    monkeypatch.setattr(_interpreter, "has_gil", lambda: True)
    advice = judge(SOURCE.interleave(decode), {"interleave(decode)": 5}).advice
    assert "workers=2." in advice and "a later map(fn" in advice


def test_the_slow_input_of_a_mix_is_called_by_its_name():
    inputs = {"web": SOURCE.map(decode), "books": SOURCE.map(decode)}
    report = judge(Pipeline.mix(inputs).map(decode).prefetch(), {"books/map(decode)": 5})
    assert report.bottleneck == "books/map(decode)" and "web/map(decode)" in str(report)
    assert report.stages[-2].name == "map(decode)"


def test_the_advice_knows_of_transfers_caches_and_pools_that_size_themselves():
    assert "fewer bytes" in judge(SOURCE.prefetch_to_device(), {"to_device": 5}).advice
    assert "cache()" in judge(SOURCE.prefetch(), {"source(list)": 5}).advice
    assert 'workers="auto"' in judge(SOURCE.map(decode), {"map(decode)": 5}).advice
