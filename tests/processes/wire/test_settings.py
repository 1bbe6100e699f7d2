import csv
import os
import socket
import sys
import warnings

import jax
import pytest

from prefetch import Pipeline
from tests import support
from tests.light import Computed
from tests.processes.support import flat, linux, loader, module_from


@pytest.mark.subprocess
def test_workers_are_light_and_keep_off_the_accelerator(monkeypatch):
    def look(_):
        heavy = [name for name in ("jax", "torch", "absl") if name in sys.modules]
        return heavy, [os.environ.get(name) for name in names], hash("word")

    names = ["JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "SET_LATER"]
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")
    batches = loader(Computed(40, look), 4, collate_fn=list)
    for value in ("a", "b", None):
        monkeypatch.setenv("SET_LATER", value) if value else monkeypatch.delenv("SET_LATER")
        first, *rest = [record for batch in batches for record in batch]
        assert first[:2] == ([], ["cpu", "", "1", value]) and rest == [first] * 39


@pytest.mark.subprocess
def test_a_worker_may_use_jax_and_the_package_under_the_callers_settings():
    def compute(x):
        import prefetch

        return str(jax.numpy.asarray(0.5).dtype), prefetch.Collate()([x, x]).tolist()

    pipeline = Pipeline([jax.numpy.arange(2)]).map(compute, processes=True)
    with jax.enable_x64(True):
        assert list(pipeline) == [("float64", [[0, 1], [0, 1]])]
    assert next(iter(pipeline))[0] == "float32"


@pytest.mark.subprocess
def test_with_a_hash_seed_workers_hash_as_their_parent_does(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    support.script("""
        import prefetch
        assert list(prefetch.Pipeline(["ann"]).map(hash, processes=True)) == [hash("ann")]
    """)


@pytest.mark.subprocess
def test_warning_filters_and_the_settings_of_the_standard_library_are_carried_over(monkeypatch):
    class Mine(UserWarning):
        pass

    def look(_):
        warnings.warn("ignored", Mine, stacklevel=1)
        try:
            warnings.warn("raised", UserWarning, stacklevel=1)
        except UserWarning:
            return socket.getdefaulttimeout(), len(sys.argv)

    monkeypatch.setattr(sys, "argv", ["a/long/path/to/one/of/the/shards.jsonl"] * 5000)
    warnings.simplefilter("error", UserWarning)
    warnings.simplefilter("ignore", Mine)
    socket.setdefaulttimeout(1e-6)
    try:
        assert list(Pipeline([0]).map(look, processes=True)) == [(1e-6, 5000)]
    finally:
        socket.setdefaulttimeout(None)


@pytest.mark.subprocess
def test_a_setting_from_worker_init_fn_lasts_in_a_persistent_worker():
    dataset = Computed(1, lambda _: csv.field_size_limit())
    options = {"worker_init_fn": lambda _: csv.field_size_limit(7), "persistent_workers": True}
    assert flat(loader(dataset, workers=1, **options).repeat(2)) == [7, 7]


@pytest.mark.subprocess
def test_a_folder_on_the_path_that_is_made_between_epochs_is_found(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "later")
    dataset = Computed(2, module_from("def read(i): return i", tmp_path, monkeypatch).read)
    sys.path.reverse()
    batches = loader(dataset, workers=1)
    assert flat(batches) == [0, 1]
    (tmp_path / "later").mkdir()
    dataset.fn = module_from("def read(i): return -i", tmp_path / "later", monkeypatch).read
    assert flat(batches) == [0, -1]


@pytest.mark.subprocess
def test_a_worker_has_its_parents_counts_and_only_asking_for_them_starts_a_backend(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")
    source = """if True:
        import sys, jax, numpy as np, prefetch, pytest
        from jax import local_device_count

        def on_a_worker(fn):
            return next(iter(prefetch.Pipeline([np.arange(6)]).map(fn, processes=True)))

        with pytest.raises(RuntimeError, match="Call jax.devices"):
            on_a_worker(lambda _: eval("__import__('jax').process_count()"))
        jax.config.update("jax_num_cpu_devices", 3)
        assert on_a_worker(prefetch.shard).shape == (3, 2)
        jax.process_index, jax.process_count = lambda: 1, lambda: 2
        assert on_a_worker(lambda _: (
            jax.process_index(), jax.process_count(), local_device_count(), len(jax.devices()),
            len(jax.local_devices()), sys.flags.utf8_mode
        )) == (1, 2, 3, 6, 3, 1)
    """
    assert support.python("-X", "utf8", "-c", source).returncode == 0


@pytest.mark.subprocess
@linux
def test_a_worker_leaves_no_named_semaphore():
    def locks(_):
        import multiprocessing

        multiprocessing.kept = multiprocessing.get_context("spawn").Lock()
        return multiprocessing.kept._semlock.name, multiprocessing.Lock()._semlock.name

    ((named, by_default),) = Pipeline([0]).map(locks, workers=1, processes=True)
    assert by_default is None
    support.wait_until(lambda: not os.path.exists(f"/dev/shm/sem.{named[1:]}"))
