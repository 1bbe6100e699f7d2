"""The examples that need Orbax, jaxline or Fashion-MNIST."""

import re
import shutil
import signal

import pytest

from tests import support
from tests.integration.support import FASHION_MNIST
from tests.whole.programs import make_example_on_a_stand_in, numbers, run

pytestmark = pytest.mark.subprocess

# Runs an example unchanged, but for a SIGKILL as it asks for a batch.
KILLER = """
import itertools, os, runpy, signal, sys
import prefetch

calls, real, at = itertools.count(), prefetch.Stream.__next__, int(sys.argv[1])
def killing(stream):
    if next(calls) == at:
        os.kill(os.getpid(), signal.SIGKILL)
    return real(stream)
prefetch.Stream.__next__ = killing
sys.argv[:2], sys.path[0] = [], "examples"
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.fixture(autouse=True)
def _shared_compilations(monkeypatch, tmp_path_factory):
    """The programs that a test starts compile only what no earlier one has."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "jax"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def test_make_example_learns_fashion_mnist_from_pinned_memory():
    count, accuracy = make_example_on_a_stand_in(FASHION_MNIST)
    assert count == 10_000 and accuracy >= 0.85


@pytest.mark.parametrize(
    ("name", "flags", "call"),
    [("resume_with_orbax", [], 37), ("jaxline_experiment", ["--noisy_input"], 141)],
)
def test_a_killed_run_ends_with_the_same_parameters(name, flags, call, tmp_path):
    unbroken = run(name, *flags, f"--checkpoint_dir={tmp_path / 'unbroken'}").stdout.splitlines()
    flags = [*flags, f"--checkpoint_dir={tmp_path / 'killed'}"]
    killed = support.python(
        "-c", KILLER, call, f"examples/{name}.py", *flags, devices=1, check=False
    )
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = run(name, *flags).stdout.splitlines()
    assert numbers(resumed[0])[0] in (20, 30, 60)  # Each in mid-epoch: one has 23 steps.
    assert resumed[-1] == unbroken[-1] and resumed[-1].startswith("Final parameters")


def test_orbax_saves_the_position_of_each_of_two_hosts(tmp_path):
    flags = ["--hosts=2", f"--checkpoint_dir={tmp_path}"]
    unbroken = run("resume_with_orbax", *flags).stdout.splitlines()
    for step in (40, 50, 60):
        shutil.rmtree(tmp_path / str(step))
    resumed = run("resume_with_orbax", *flags).stdout.splitlines()
    assert resumed[:2] == ["Starting after step 30."] * 2
    assert resumed[2:] == unbroken[2:] == [unbroken[-1]] * 2 and "Final" in unbroken[-1]


def test_the_jaxline_experiment_trains_restores_and_evaluates():
    count, accuracy = numbers(run("jaxline_experiment").stdout.splitlines()[0])
    assert count == 360 and accuracy >= 0.9


@pytest.mark.timeout(400)
def test_the_language_model_is_killed_on_two_hosts_and_resumes_on_three():
    with support.started(support.ROOT / "examples/language_model.py") as run:
        output, errors = run.communicate()
    assert run.returncode == 0, output + errors
    steps = re.findall(r"Step (\d+) on (\d) hosts: batch (\w+), loss (\S+)", output)
    unbroken, killed, resumed = steps[:12], steps[12:-7], steps[-7:]
    assert len({batch for _, _, batch, _ in unbroken}) == 12 and killed == unbroken[:7]
    assert float(unbroken[-1][3]) < float(unbroken[0][3]) - 1
    for (step, _, batch, loss), got in zip(unbroken[5:], resumed, strict=True):
        assert got[:3] == (step, "3", batch) and float(got[3]) == pytest.approx(float(loss), 0.01)
