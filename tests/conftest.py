import gc
import os
import signal

# Before JAX is imported. The suite runs on whatever backend JAX finds: this counts only on CPU.
os.environ.setdefault("PREFETCH_TEST_DEVICES", "8")
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=" + os.environ["PREFETCH_TEST_DEVICES"]
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes may share one GPU.

import hypothesis
import jax
import pytest

from prefetch._runtime import threads
from tests import recording_client, support

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# A shell's background job starts with Ctrl-C ignored, and would pass that on to its children.
signal.signal(signal.SIGINT, signal.default_int_handler)
threads.Thread.start = support.start_and_remember


def pytest_configure(config):
    config.addinivalue_line("markers", "default_seeds: loaders with no seed each get their own")
    config.addinivalue_line("markers", "eight_devices: skipped with any other number of devices")
    config.addinivalue_line("markers", "cpu_backend: relies on JAX keeping arrays in host memory")
    config.addinivalue_line("markers", "subprocess: starts a process, which may be a worker")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Or each full collection would walk every library and every test again.


def pytest_runtest_setup(item):
    if item.get_closest_marker("eight_devices") and jax.device_count() != 8:
        pytest.skip("needs 8 devices")
    if item.get_closest_marker("cpu_backend") and jax.default_backend() != "cpu":
        pytest.skip("needs JAX on CPU")


@pytest.fixture(autouse=True)
def _no_thread_outlives_its_test():
    yield
    try:
        support.assert_threads_end()
    finally:
        threads.stop_all()  # Or one test's leftovers would fail, and slow, all that follow.


@pytest.fixture(autouse=True)
def _loaders_are_paired(request, monkeypatch):
    """Most tests compare one loader with another, so each stands for the first of its program."""
    if not request.node.get_closest_marker("default_seeds"):
        monkeypatch.setattr("prefetch._state.default_seeds._current_count", dict)


@pytest.fixture
def stand_in(monkeypatch):
    """A GPU's client, through which arrays of every size are staged."""
    recording_client.stage_everything(monkeypatch)
    client = recording_client.RecordingClient(monkeypatch, lag=3, large=1)
    yield client
    client.finish_all()
    assert client.violations == []


@pytest.fixture
def client(monkeypatch):
    """A GPU's client, with the real threshold for staging."""
    client = recording_client.RecordingClient(monkeypatch, lag=2)
    yield client
    client.finish_all()
    assert client.violations == []


@pytest.fixture
def spend(monkeypatch):
    """A clock that moves only when told to."""
    now = [1.0]
    for module in (
        "_runtime.meter",
        "_runtime.scope",
        "_runtime.reader",
        "_workers.thread_pool",
    ):
        monkeypatch.setattr(f"prefetch.{module}.clock", lambda: now[0])

    def spend(seconds, value=None):
        now[0] += seconds
        return value

    return spend


@pytest.fixture
def gate():
    """A place for the user's code to get stuck in. It opens when the test ends."""
    gate = support.Gate()
    yield gate
    gate.open()
