import pytest

from tests import support


@pytest.mark.subprocess
def test_the_batch_modules_work_without_importing_jax():
    support.script(
        """
        import collections, importlib, pkgutil, sys, types
        import numpy as np

        package = sys.modules["prefetch"] = types.ModuleType("prefetch")
        package.__path__ = ["prefetch"]
        for module in pkgutil.iter_modules(["prefetch/_batch"]):
            importlib.import_module(f"prefetch._batch.{module.name}")
        from prefetch._batch import collate, ownership, padding
        from prefetch._datasets import dataset

        Pair = collections.namedtuple("Pair", "x y")
        rows = dataset.ArrayDataset({"pair": Pair(np.eye(2), ["a", "b"])})
        batch = collate.Collate()([ownership.deep_copy(rows[0]), rows[1]])
        assert padding.pad_and_mask(batch, 3)["pair"].x.shape == (3, 2)
        assert not {"jax", "chex", "absl", "torch"} & set(sys.modules)
        """
    )
