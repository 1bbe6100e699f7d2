"""The examples that need no other library, run as a user would."""

import gzip
import re

import numpy as np
import pytest

from tests.whole.programs import make_example_on_a_stand_in, metrics, numbers, run

pytestmark = pytest.mark.subprocess


def test_the_classifier_learns_digits():
    result = run("train_classifier")
    count, accuracy = metrics(result)
    assert count == 360 and accuracy >= 0.9
    assert "4 devices" in result.stdout and "1500/1500" in result.stderr


def test_make_example_needs_no_download_and_sends_each_batch_from_pinned_memory(tmp_path):
    count, accuracy = make_example_on_a_stand_in(tmp_path / "missing", "--steps=60")
    assert count == 360 and accuracy >= 0.9


def test_the_classifier_reads_mnist_files_zipped_or_not(tmp_path):
    for split, count in (("train", 300), ("t10k", 21)):
        labels = (np.arange(count) % 10).astype(np.uint8)
        pixels = 255 * np.eye(10, dtype=np.uint8)[labels].reshape(count, 2, 5)
        for name, array in (("images-idx3-ubyte.gz", pixels), ("labels-idx1-ubyte", labels)):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            with (gzip.open if "gz" in name else open)(tmp_path / f"{split}-{name}", "wb") as file:
                file.write(header + array.tobytes())
    assert metrics(run("train_classifier", f"--data_dir={tmp_path}", "--steps=100")) == [21, 1]


def test_embedding_gives_one_row_per_example_in_order():
    shape, difference = run("embed_dataset").stdout.splitlines()
    assert numbers(shape) == [1437, 16, 0, 1436] and numbers(difference)[0] < 1e-5


def test_ragged_outputs_go_back_to_their_scenes():
    right, scenes = numbers(run("ragged_scenes").stdout)
    assert scenes == 101 and right >= 99


def test_several_hosts_start_with_one_command():
    lines = re.findall(r"Host \d: .*", run("several_hosts").stdout)
    (_, *first), (_, *second) = map(numbers, lines)
    assert first == second and first[0] == 360 and first[1] >= 0.9
