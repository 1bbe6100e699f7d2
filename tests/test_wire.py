"""What is sent to and from worker processes, tried in one process."""

import dataclasses
import functools
import json
import os
import random
import socket
import subprocess
import sys
import threading

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from hypothesis.extra import numpy as arrays

from prefetch._batch.leaves import Ragged
from prefetch._memory import shared_files
from prefetch._processes import blame, shipping
from prefetch._processes.connection import Connection
from prefetch._processes.pickling import Packer, unpack


def packed(value, least=16):
    return unpack(Packer(least).pack(value))


def shipped(value):
    """A copy, and the bytes that the workers would share for it."""
    arena = shipping.Arena()
    shipment = arena.store(value)
    memory = shipping.map_privately(arena.descriptor)
    return shipping.unpack_shipment(shipment, memory), len(memory)


@strategies.composite
def views(draw):
    dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes()
    shape = draw(arrays.array_shapes(min_dims=0, min_side=0, max_side=12))
    dtype = draw(dtypes | strategies.just(np.dtype(jnp.bfloat16)))
    noise = np.random.default_rng(0).integers(0, 2, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    whole = np.ndarray(shape, dtype, noise.copy(), order=draw(strategies.sampled_from("CF")))
    whole.flags.writeable = draw(strategies.booleans())
    indices = draw(strategies.lists(arrays.basic_indices(shape), max_size=4))
    return [whole.T, *(view for i in indices if isinstance(view := whole[i], np.ndarray))]


@hypothesis.given(views())
def test_any_view_of_any_array_arrives_equal(sent):
    for copies in (packed(sent), shipped(sent)[0]):
        for copy, original in zip(copies, sent, strict=True):
            assert copy.shape == original.shape
            assert copy.astype(original.dtype).tobytes() == original.tobytes()


def test_arrays_of_other_kinds_keep_what_is_theirs():
    ragged = np.arange(100).view(Ragged)
    ragged.groups = 4
    masked = np.ma.masked_less(np.arange(100), 5)
    objects = np.array([{"a": 1}, None] * 50)
    for copy in (packed([ragged, masked, objects]), shipped([ragged, masked, objects])[0]):
        assert type(copy[0]) is Ragged and copy[0].groups == 4
        assert copy[1].tolist() == masked.tolist() and copy[2].tolist() == objects.tolist()


def test_overlapping_views_cost_no_more_than_twice_their_array_and_a_small_view_only_itself():
    tokens = np.arange(100_000)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 500)
    slices = [tokens[i : i + 5000] for i in range(0, 95_000, 100)]
    (copy_of_windows, copies), size = shipped((windows, slices))
    assert size < 2.1 * tokens.nbytes
    assert np.array_equal(copy_of_windows[::997], windows[::997]) and np.array_equal(copies, slices)
    assert shipped(tokens[:1000])[1] < 10_000


def test_a_system_without_memfd_uses_a_file_with_no_name(monkeypatch, tmp_path):
    monkeypatch.setattr(shared_files.ctypes, "CDLL", lambda _: None)
    monkeypatch.setattr(shared_files.tempfile, "tempdir", str(tmp_path))
    assert shipped(np.arange(1000))[0].sum() == 499_500 and os.listdir(tmp_path) == []


@pytest.mark.parametrize("size", [16, 4096])
def test_views_that_overlap_still_do(size):
    for views_of in (lambda x: (x, x.reshape(4, -1).T), lambda x: (x[:4], x[:2, None])):
        first, second = shipped(views_of(np.zeros(size)))[0]
        first[0] = 7
        assert second[0, 0] == 7


def test_cached_functions_and_properties_of_a_script_are_sent():
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    class Local:
        @functools.cached_property
        def value(self):
            return [fibonacci(80)]

    copy = shipped(Local())[0]
    assert copy.value is copy.value and copy.value == [23416728348467685]


def test_a_change_to_a_shipped_array_is_private():
    arena = shipping.Arena()
    shipment = arena.store(np.ones(10_000))
    first, second = (
        shipping.unpack_shipment(shipment, shipping.map_privately(arena.descriptor)) for _ in "ab"
    )
    first /= 255
    assert second.min() == 1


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


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)
        self.itself = self


def closure():
    database = threading.Lock()
    return lambda: database


def local_class():
    class Local:
        guard = threading.Lock()

    return Local()


@pytest.mark.parametrize(
    ("value", "culprit"),
    [
        (Holder(a=1, b=Holder(files={"k": [0, threading.Lock()]})), "x.b.files['k'][1], a lock"),
        (Holder(fn=closure()), "`database` (used by closure.<locals>.<lambda>), a lock"),
        (functools.partial(print, file=(i for i in ())), "x.keywords['file'], a generator"),
        (local_class(), "Local.guard, a lock"),
        (Holder(local=threading.local()).__init__, "x.__self__.local, a _local"),
    ],
)
def test_what_cannot_be_sent_is_named(value, culprit):
    assert blame.explain(value, "x", TypeError()).startswith(culprit)


@pytest.mark.parametrize("mode", ["r", "r+", "a", "rb"])
def test_an_open_file_is_refused_by_name(tmp_path, mode):
    (tmp_path / "lines").write_bytes("é\r\né\r\n".encode())
    with open(tmp_path / "lines", mode) as file:
        for send in (packed, shipped):
            with pytest.raises(TypeError, match="cannot pickle") as caught:
                send(Holder(file=file))
        problem = blame.explain(Holder(file=file), "x", caught.value)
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


def test_messages_larger_than_the_socket_arrive_in_order_with_their_descriptors():
    ends = socket.socketpair()
    sender, receiver = map(Connection, ends)
    for end in ends:
        end.setblocking(False)
    sent = [np.full(size, 7, np.uint8) for size in (0, 10**7, 3, 10**6)]
    for array in sent:
        descriptor = shared_files.new_file(len(array))
        sender.post({"array": array}, descriptor)
        os.close(descriptor)
    for array in sent:
        while (received := receiver.receive()) is None:
            sender.flush()
        (descriptor,) = received.descriptors
        assert np.array_equal(received.message["array"], array)
        assert os.fstat(descriptor).st_size == len(array)
        os.close(descriptor)
    sender.close()
    with pytest.raises(EOFError):
        receiver.receive()
    receiver.close()
