"""The pool of buffers: a block is lent again exactly when nothing can see it."""

import mmap
import threading

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import Collate
from prefetch._memory import buffers
from prefetch._memory.buffers import BufferPool, buffer_of
from tests import support

MB = 2**20


def counting_pool(max_bytes):
    """A pool, and the size of each buffer that it makes."""
    sizes = []

    def new_buffer(size, most):
        sizes.append(size)
        return buffers.new_buffer(size)

    return BufferPool(new_buffer, max_bytes), sizes


VIEWS = {
    "itself": lambda x: x,
    "slice of a slice": lambda x: x[8:][::2],
    "other dtype": lambda x: x.view(jnp.bfloat16).reshape(2, -1).T,
    "subclass": lambda x: x.view(np.recarray)[1:],
    "as a buffer": lambda x: np.ndarray((2,), np.int32, x, 8),
    "through a memoryview": lambda x: np.frombuffer(memoryview(x)[4:], np.int8),
    "watched": lambda x: buffers.tracked_view(x.view(jnp.float8_e5m2)[::3])[0],
}


@pytest.mark.parametrize("make_view", VIEWS.values(), ids=VIEWS)
def test_any_view_keeps_a_buffer_in_use(make_view):
    buffer = buffers.Buffer(mmap.mmap(-1, 4096))
    with support.no_gc():
        view = make_view(buffer.lend())
        assert buffer_of(view) is buffer and buffer_of(view.copy()) is None
        with pytest.raises(RuntimeError, match="in use"):
            buffer.lend()
        del view
        assert buffer.is_free()


def test_a_buffer_is_pinned_once_and_unpinned_when_its_last_view_has_gone():
    calls = []

    def pin(address, size):
        calls.append((address % mmap.PAGESIZE, size))
        return lambda: calls.append("unpin")

    buffers.new_buffer(MB).pin(pin)  # A private one, which a fork could move.
    pool = BufferPool(lambda size, most: buffers.new_buffer(size, is_shared=True))
    view = pool.take(MB)[5:]
    buffer_of(view).pin(pin)
    buffer_of(view).pin(pin)
    pool.close()
    assert calls == [(0, MB)] and pool.take(MB) is None
    del view
    assert calls == [(0, MB), "unpin"]


@hypothesis.given(st.lists(st.tuples(st.integers(1, 40_000), st.integers(0, 7)), max_size=60))
def test_loans_never_overlap_or_pass_the_bound(requests):
    pool = BufferPool(max_bytes=200_000)
    held = {}
    for nbytes, slot in requests:
        held.pop(slot, None)
        in_use = sum(buffer_of(block).size for block in held.values())
        held[slot] = pool.take(nbytes)
        if held[slot] is None:
            del held[slot]
            assert in_use + buffers.size_class(nbytes) > 200_000
        else:
            assert len(held[slot]) == nbytes
            held[slot][...] = slot
        assert all((block == key).all() for key, block in held.items())
        assert sum(buffer_of(block).size for block in held.values()) <= 200_000


def test_changing_sizes_settle_on_a_few_buffers():
    pool, sizes = counting_pool(8 * MB)
    for nbytes in np.random.default_rng(0).integers(MB // 4, 2 * MB, 500).tolist():
        assert pool.take(nbytes) is not None
    assert len(sizes) < 10


def test_the_bound_is_at_least_four_batches():
    pool, _ = counting_pool(MB)
    pool.expect_batch([MB, 2 * MB])
    held = [pool.take(size) for _ in range(4) for size in (MB, 2 * MB)]
    assert all(block is not None for block in held) and pool.take(MB) is None


def test_spares_are_the_newest_pinned_buffers_within_the_bound_of_one_pool():
    def closed_pool(pin):
        pool = BufferPool(lambda size, most: buffers.new_buffer(size, is_shared=True), 4 * MB)
        blocks = [pool.take(MB) for _ in range(3)]
        for block in blocks:
            buffer_of(block).pin(pin)
        spares.keep(pool.close(), pool.max_bytes)
        return blocks

    spares = buffers.Spares()
    unpinned = []
    closed_pool(lambda address, size: None)
    assert not spares
    closed_pool(lambda address, size: lambda: unpinned.append("old"))
    in_use = closed_pool(lambda address, size: lambda: unpinned.append("new"))[0]
    assert unpinned == ["old", "old"]
    assert spares.take(2 * MB, 9 * MB) is spares.take(1, MB // 2) is None
    taken = list(iter(lambda: spares.take(1, MB), None))
    assert len(taken) == 3 and buffer_of(in_use) not in taken


def test_threads_never_get_the_same_buffer():
    pool = BufferPool()
    wrong = []

    def work(value):
        for _ in range(300):
            block = pool.take(50_000)
            block[...] = value
            wrong.append((block != value).any())

    threads = [threading.Thread(target=work, args=(value,)) for value in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(wrong) == 1200 and not any(wrong)


def test_rows_on_offer_are_collated_in_place_but_only_once():
    block = BufferPool().take(96).view(np.int32).reshape(6, 4)
    block[...] = np.arange(24).reshape(6, 4)

    def is_in_place(rows):
        batch = Collate()(rows)
        assert batch.tolist() == [row.tolist() for row in rows]
        return buffer_of(batch) is not None

    assert not is_in_place(list(block))
    buffers.offer_rows(block)
    assert not is_in_place(list(block[::2])) and not is_in_place(list(block[::-1]))
    assert is_in_place(list(block[:3])) and is_in_place(list(block[3:]))
    assert not is_in_place(list(block[2:4]))
