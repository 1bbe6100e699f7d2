"""Which differences between two hosts' sequences their checkpoints show."""

import pathlib

import numpy as np

from prefetch._state import splits


def checkpoints(items):
    queue = splits.new_queue()
    log = splits.SequenceLog(queue, "1", 0)
    for item in items:
        log.add(item)
    log.end()
    return list(queue)


def test_a_late_swap_or_a_missing_file_shows_and_another_folder_does_not():
    names = [f"/data/part-{letter}" for letter in "abcdefghijk"]
    expected = checkpoints(names)
    assert [each.items for each in expected] == [1, 2, 4, 8, -1]
    assert checkpoints(pathlib.Path("/mnt/host", name[1:]) for name in names) == expected
    for other in ([*names[:9], names[10], names[9]], names[:10]):
        assert checkpoints(other)[:4] == expected[:4] and checkpoints(other)[4] != expected[4]


def test_arrays_are_compared_at_first_and_then_only_counted():
    arrays = [np.full(2, i) for i in range(300)]
    expected = checkpoints(arrays)
    assert checkpoints([*arrays[:299], None]) == expected != checkpoints(arrays[:299])
    assert checkpoints(arrays[::-1])[0] != expected[0]
