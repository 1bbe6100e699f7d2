import os
import sys

import jax
import pytest

from prefetch import Pipeline
from tests import support
from tests.light import Computed
from tests.processes.support import loader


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
