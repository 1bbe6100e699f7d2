"""Runs an example as a user would, and reads what it prints."""

import re
import shlex
import subprocess

import pytest

from tests import support


def run(name, *flags):
    return support.python(f"examples/{name}.py", *flags, devices=1)


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.?\d*(?:e[-+]\d+)?", text)]


def metrics(result):
    """Test images and accuracy, once the masked figures are seen to equal NumPy's."""
    masked, plain = map(numbers, result.stdout.splitlines()[-2:])
    assert masked == pytest.approx(plain, abs=2e-4)
    return masked[:2]


WITH_STAND_IN = """
import runpy, sys, pytest
from tests.recording_client import RecordingClient, count_copies

patch = pytest.MonkeyPatch()
client, copies = RecordingClient(patch, lag=3), count_copies(patch)
sys.argv[:1], sys.path[0] = [], "examples"
try:
    runpy.run_path(sys.argv[0], run_name="__main__")
finally:
    client.finish_all()
    counts = client.puts, len(copies), client.restaged, client.pins, len(client.violations)
    print(*counts, file=sys.stderr)
"""


def make_example_on_a_stand_in(data_dir, flags=""):
    """Runs what `make example` does, checks its copies and pins, and gives its metrics."""
    make = ["make", "-ns", "-o", ".venv-examples/ready", "example", f"FASHION_MNIST={data_dir}"]
    command = subprocess.check_output([*make, f"ARGS={flags}"], cwd=support.ROOT, text=True)
    result = support.python("-c", WITH_STAND_IN, *shlex.split(command)[1:], devices=1)
    puts, copies, restaged, pins, violations = numbers(result.stderr.splitlines()[-1])
    assert puts == copies > 50 and restaged == violations == 0 and 0 < pins <= 8
    assert "went from pinned memory: 100%" in result.stdout
    return metrics(result)
