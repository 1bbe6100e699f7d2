import gc

import jax
import numpy as np
import pytest
from absl import logging

from prefetch import DataLoader, prefetch_to_device
from prefetch._devices import pinning
from tests import support
from tests.devices.support import DATA, Stage, gathered, generated, refilled, wrong_batches
from tests.recording_client import RecordingClient

DEVICE = jax.devices()[0]


PASSES = {
    "one pipeline": lambda loader, placed: placed,
    "a chain for each epoch": lambda loader, _: loader.prefetch_to_device(0, sharding=DEVICE),
    "the function": lambda loader, _: prefetch_to_device(loader, 0, sharding=DEVICE),
}


@pytest.mark.parametrize("make_pass", PASSES.values(), ids=PASSES)
def test_later_epochs_and_validation_pin_nothing_and_all_goes_with_the_pipeline(client, make_pass):
    loader = gathered()
    placed = loader.prefetch_to_device(0, sharding=DEVICE)
    with support.no_gc():
        assert np.array_equal(np.concatenate(list(make_pass(loader, placed))), DATA)
        pinned = client.ranges()
        for size in (8, 16):
            validation = generated(size).prefetch_to_device(0, sharding=DEVICE)
            assert np.array_equal(np.concatenate(list(validation)), DATA)
            next(iter(make_pass(loader, placed)))  # A pass that is cut short.
            assert np.array_equal(np.concatenate(list(make_pass(loader, placed))), DATA)
        client.finish_all()
        assert client.ranges() == pinned and client.pins == len(pinned) > 0
        del loader, placed, validation
        assert client.pinned == {} and client.restaged == 0


def test_streams_that_run_at_once_share_no_buffer(client):
    pipelines = [gathered(num_workers=2).prefetch_to_device(sharding=DEVICE) for _ in range(3)]
    for _ in range(2):
        for i, batches in enumerate(zip(*pipelines, strict=True)):
            assert all(np.array_equal(x, DATA[16 * i : 16 * i + 16]) for x in batches)


@pytest.mark.subprocess
def test_worker_processes_keep_their_pinned_buffers_between_epochs(monkeypatch):
    client = RecordingClient(monkeypatch)
    loader = DataLoader(
        range(12), 1, num_workers=1, processes=True, transform=lambda i, _: np.full(2**20, i, "u1")
    )
    placed = loader.prefetch_to_device(sharding=DEVICE)
    for _ in range(2):
        assert len(list(placed)) == 12
        client.finish_all()
        support.assert_threads_end()
        assert len(client.pinned) == client.pins > 6 and client.restaged == 0
    del loader, placed
    gc.collect()
    assert client.pinned == {} and client.violations == []


@pytest.mark.subprocess
def test_evaluation_loaders_unpin_nothing_during_training_and_share_their_buffers(client):
    def evaluate(k):
        loader = DataLoader(
            range(12),
            1,
            num_workers=1,
            processes=True,
            transform=lambda i, _: np.full(2**20, i + k, "u1"),
        )
        return [np.unique(x).item() for x in loader.prefetch_to_device(sharding=DEVICE)]

    training = iter(generated().repeat().prefetch_to_device(0, sharding=DEVICE))
    for k in range(4):
        next(training)
        assert evaluate(k) == list(range(k, k + 12))
        client.finish_all()
        support.assert_threads_end()
        gc.collect()
    assert client.unpins == 0 and client.pins < 20  # With no sharing, over 6 for each loader.
    del training
    gc.collect()
    assert client.pinned == {}


@pytest.mark.parametrize(("setting", "fraction"), [("", 1), ("1", 1), ("0", 0)])
def test_a_variable_turns_pinning_off_and_the_report_tells(client, monkeypatch, setting, fraction):
    monkeypatch.setenv("PREFETCH_PIN", setting)
    stream = prefetch_to_device(generated(), sharding=DEVICE)
    assert np.array_equal(np.concatenate(list(stream)), DATA)
    report = stream.report()
    assert report.pinned_fraction == report.metrics()["pinned_fraction"] == fraction
    assert ("pinned memory: 100%" if fraction else "Nothing went from pinned") in str(report)
    assert bool(client.pins) == bool(fraction) != bool(client.restaged)


def test_a_setting_that_means_nothing_is_refused(monkeypatch):
    monkeypatch.setenv("PREFETCH_PIN", "off")
    with pytest.raises(ValueError, match="Set it to 0"):
        next(prefetch_to_device(generated(), sharding=DEVICE))


def test_a_stream_with_no_device_stage_reports_nothing_of_pinning():
    report = iter(generated()).report()
    assert report.pinned_fraction is None and "pinned" not in f"{report}{report.metrics()}"


@pytest.mark.cpu_backend
def test_a_report_on_cpu_does_not_speak_of_pinning():
    stream = prefetch_to_device(generated(), sharding=DEVICE)
    next(stream)
    assert stream.report().pinned_fraction == 0 and "pinned" not in str(stream.report())


def test_a_failure_to_pin_is_logged_once_and_changes_no_data(monkeypatch):
    logged = []
    monkeypatch.setattr(logging, "warning", lambda *args: logged.append(args))
    client = RecordingClient(monkeypatch, RuntimeError("RESOURCE_EXHAUSTED"))
    assert wrong_batches(list(map(Stage().place, refilled(6)))) == 0
    assert len(logged) == 1 and client.nudges == 0


def test_the_real_client_pins_or_declines_in_silence(monkeypatch):
    monkeypatch.setattr(pinning, "device_to_pin_for", lambda devices: devices[0])
    logged = []
    monkeypatch.setattr(logging, "warning", lambda *args: logged.append(args))
    placed = list(map(Stage().place, refilled(3)))
    assert [np.unique(x).tolist() for x in placed] == [[0], [1], [2]] and logged == []
