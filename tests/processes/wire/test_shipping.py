import functools
import os

import hypothesis
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from hypothesis.extra import numpy as arrays

from prefetch._batch.leaves import Ragged
from tests.light import Computed
from tests.processes.support import flat, linux, loader, packed, shipped, stored


@pytest.mark.subprocess
@linux
def test_workers_share_one_copy_of_an_array_and_map_files_by_name(tmp_path):
    def private_megabytes(i):
        assert rows.sum() == 2**23 and mapped[1:].sum() == 2**23 - 1
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) for line in file if "RssAnon" in line) / 1024

    rows = np.ones(2**23)
    np.save(tmp_path / "x.npy", rows)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert max(flat(loader(Computed(4, private_megabytes)))) < 60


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
    copy, _ = stored(np.ones(10_000))
    first, second = copy(), copy()
    first /= 255
    assert second.min() == 1


@pytest.mark.subprocess
def test_a_file_that_unpickling_opens_in_place_of_a_memmap_is_each_workers_own(tmp_path):
    class Reopens(Computed):
        def __setstate__(self, state):
            self.n, self.opened_in = state["n"], os.getpid()
            self.file = open(tmp_path / "x.npy", "rb")  # noqa: SIM115

        def __getitem__(self, i):
            return self.opened_in == os.getpid()

    np.save(tmp_path / "x.npy", np.arange(8))
    assert all(flat(loader(Reopens(4, np.load(tmp_path / "x.npy", mmap_mode="r")))))
