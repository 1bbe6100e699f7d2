import os

# Before JAX is imported.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
os.environ["JAX_PLATFORMS"] = "cpu"

import hypothesis
import pytest

from prefetch._runtime import threads
from tests import support

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_thread_outlives_its_test():
    yield
    try:
        support.assert_threads_end()
    finally:
        threads._stop_all()  # Or one test's leftovers would fail, and slow, all that follow.


@pytest.fixture
def gate():
    """A place for the user's code to get stuck in. It opens when the test ends."""
    gate = support.Gate()
    yield gate
    gate.open()
