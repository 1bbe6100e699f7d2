import mmap
import multiprocessing

import jax
import numpy as np
import pytest

from prefetch import _cores
from prefetch._processes.wire import views
from tests.processes.support import Holder, stored


def complaint(value):
    """None if it can be sent. Without `strict`, all of these can."""
    stored(value)
    try:
        stored(value, strict=True)
    except TypeError as error:
        assert isinstance(error.__cause__, views.Unfaithful)
        return str(error)
    return None


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jax.numpy.arange(3), "device array"),
        (lambda: jax.random.key(0), "device array"),
        (lambda: np.frombuffer(mmap.mmap(-1, 64))[1:], "shared memory"),
        (lambda: np.ndarray(2, int, memoryview(mmap.mmap(-1, 64))), "shared memory"),
        (lambda: np.frombuffer(multiprocessing.RawArray("d", 4)), "shared memory"),
    ],
)
def test_what_a_copy_would_not_serve_for_is_named(make, cause):
    said = complaint(Holder(plain=np.ones(3), parts={"x": make()}))
    assert said.startswith("the work.parts['x']") and cause in said


def test_arrays_must_fit_together_but_files_and_broadcasts_take_no_room(tmp_path, monkeypatch):
    monkeypatch.setattr(views, "room_for_a_copy", lambda: 3e6)
    np.save(tmp_path / "x.npy", np.ones(10**6))
    mapped = [np.load(tmp_path / "x.npy", mmap_mode=mode) for mode in ("r", "r+")]
    assert complaint([*mapped, np.broadcast_to(0.0, 10**7), np.ones(250_000)]) is None
    assert "4 MB, and only 3 MB" in complaint([np.ones(250_000), np.ones(250_000)])
    assert "4 MB, and only 3 MB" in complaint(bytes(4 * 10**6))


@pytest.mark.parametrize(
    ("line", "folder", "names", "prefix"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), ""),
        ("4:memory:/job", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_is_free(
    line, folder, names, prefix, tmp_path, monkeypatch
):
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    (tmp_path / folder).mkdir()
    stat = f"anon 5\n{prefix}active_file 100\n{prefix}inactive_file 300\n"
    for name, text in zip((*names, "memory.stat"), ("1000\n", "900\n", stat)):
        (tmp_path / folder / name).write_text(text)
    monkeypatch.setattr(_cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_cores, "_GROUPS", tmp_path)
    assert views.room_for_a_copy() == 0.8 * 500
