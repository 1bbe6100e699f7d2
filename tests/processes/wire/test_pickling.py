import dataclasses
import json
import multiprocessing.managers
import os
import random
import subprocess
import sys
import threading

import numpy as np
import pytest

from prefetch import Pipeline
from prefetch._processes.wire import blame
from tests.light import Computed
from tests.processes.support import Holder, flat, loader, packed, shipped


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_memmap_and_its_views_go_by_name(tmp_path, mode):
    values = np.arange(200_000).reshape(-1, 4)
    np.save(tmp_path / "x.npy", values)
    mapped = np.load(tmp_path / "x.npy", mmap_mode=mode)
    sent = [mapped, mapped[100:, ::-2], np.asarray(mapped)[7], mapped.view(np.uint8)]
    copies, size = shipped(sent)
    assert size < 5000
    for copy, original in zip(copies, sent):
        assert type(copy) is type(original) and np.array_equal(copy, original)
        assert copy.flags.writeable == (mode == "r+")


@pytest.mark.parametrize("event", ["changed in private", "deleted", "replaced", "computed from"])
def test_a_memmap_that_differs_from_its_file_goes_by_value(tmp_path, event):
    path = tmp_path / "x.npy"
    np.save(path, np.arange(10_000))
    mapped = np.load(path, mmap_mode="c" if event == "changed in private" else "r")
    if event == "changed in private":
        mapped[1234] = -1
    elif event == "computed from":
        mapped = mapped.copy()
        mapped[1234] = -1
    else:
        path.unlink()
    if event == "replaced":
        np.save(path, -np.arange(10_000))
    assert np.array_equal(shipped(mapped)[0], mapped)


def test_a_method_of_a_global_generator_stays_bound_to_it():
    draw, draw_array = shipped((random.random, np.random.rand))[0]
    assert draw.__self__ is random.random.__self__
    assert draw_array.__self__ is np.random.rand.__self__


class TwoArguments(OSError):
    def __init__(self, path, line):
        super().__init__(f"{path}:{line}")
        self.line = line


class Prefixed(Exception):
    def __init__(self, text):
        super().__init__(f"bad {text}")


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


ERRORS = [
    TwoArguments("a", 3),
    Prefixed("record"),
    Frozen(7),
    FileNotFoundError(2, "No such file", "x.jpg"),
    UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
    json.JSONDecodeError("Expecting", "{", 1),
    subprocess.CalledProcessError(3, "ffmpeg"),
    np.exceptions.AxisError(3, 2),
    KeyError("k"),
    SystemExit(4),
    ExceptionGroup("two", [Prefixed("one"), KeyError(2)]),
]


@pytest.mark.subprocess
@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_an_error_keeps_its_type_its_text_and_its_traceback(error):
    try:
        raise error
    except BaseException:
        copy = packed(packed(error))
    assert type(copy) is type(error) and str(copy) == str(error)
    (note,) = vars(copy).pop("__notes__")
    assert "raise error" in note and vars(copy) == vars(error)


def test_what_an_error_cannot_send_becomes_text():
    error = ValueError("bad", threading.Lock())
    error.file = threading.Lock()
    error.itself = error
    copy = packed(error)
    assert type(copy) is ValueError and "lock" in copy.args[1] and "lock" in copy.file


@pytest.mark.parametrize("mode", ["r", "r+", "a", "rb"])
def test_an_open_file_is_refused_by_name(tmp_path, mode):
    (tmp_path / "lines").write_bytes("é\r\né\r\n".encode())
    with open(tmp_path / "lines", mode) as file:
        for send in (packed, shipped):
            with pytest.raises(TypeError, match="cannot pickle") as caught:
                send(Holder(file=file))
        problem = str(blame.unsendable(Holder(file=file), "x", caught.value))
    assert problem.startswith(f"x.file, a {type(file).__name__}")


@pytest.mark.parametrize("name", ["stdout", "stderr"])
def test_a_standard_stream_stands_for_the_receivers_own(monkeypatch, name):
    with open(os.devnull, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, name, stream)
        assert packed(stream) is stream


def test_a_memoryview_is_sent_only_if_its_items_are_bytes():
    assert list(packed(memoryview(b"abcd")[::2])) == list(b"ac")
    for array in (np.arange(4), np.zeros((2, 2), np.uint8)):
        with pytest.raises(TypeError, match="memoryview"):
            packed(array.data)


@pytest.mark.subprocess
def test_workers_read_and_write_through_a_managers_proxies():
    with multiprocessing.get_context("spawn").Manager() as manager:
        items = manager.list([5, 6, 7])
        cache = manager.dict()
        assert flat(loader(Computed(3, lambda i: cache.setdefault(i, items[i])))) == [5, 6, 7]
        assert dict(cache) == {0: 5, 1: 6, 2: 7}
        lock, count, seen = manager.Lock(), manager.Value("i", 0), manager.Array("i", [0] * 9)

        def record(i):
            with lock:
                count.value += 1
            seen[i] = i
            return i

        assert flat(loader(Computed(9, record))) == list(seen) and count.value == 9


@pytest.mark.subprocess
def test_the_proxy_of_a_manager_with_a_key_of_its_own_is_named():
    context = multiprocessing.get_context("spawn")
    with (
        multiprocessing.managers.SyncManager(authkey=b"its own", ctx=context) as manager,
        pytest.raises(multiprocessing.AuthenticationError, match="Connect to the Manager"),
    ):
        list(loader(manager.list([5]), workers=1))


@pytest.mark.subprocess
def test_a_class_from_a_script_comes_back_as_itself_and_unchanged():
    @dataclasses.dataclass
    class Point:
        x: int
        moves = 0

        def moved(self):
            type(self).moves += 1
            return type(self)(self.x + 1)

    method = Point.moved
    points = list(Pipeline(map(Point, range(300))).map(lambda p: p.moved(), processes=True))
    assert points == [Point(i + 1) for i in range(300)]
    assert Point.moves == 0 and Point.moved is method
