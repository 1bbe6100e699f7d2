"""Makes an installed jaxline run on current JAX."""

import importlib
from typing import Any

import jax

from prefetch import _shortcuts
from prefetch._compat import trees
from prefetch._devices.transfer import copy_in_place


def patch_jaxline() -> None:
    """Puts this package's functions into `jaxline.utils`, and fixes its `InMemoryCheckpointer`.

    Call it before training, and before any `from jaxline.utils import ...`. It is safe to call
    twice, and changes nothing in `jax`. The checkpointer then copies the experiment's arrays to
    the host, so that later steps can donate them.

    Raises:
        ModuleNotFoundError: If jaxline is not installed.
    """
    utils: Any = importlib.import_module("jaxline.utils")
    for fn in (_shortcuts.py_prefetch, _shortcuts.double_buffer, _shortcuts.double_buffer_on_gpu):
        setattr(utils, fn.__name__, fn)
    utils.bcast_local_devices, utils.get_first = trees.bcast_local_devices, trees.get_first
    utils.InMemoryCheckpointer.save = _save


def _save(self: Any, ckpt_series: str) -> None:
    """Saves a checkpoint, as copies that later steps can neither donate nor change."""
    utils = importlib.import_module("jaxline.utils")
    live = self.get_experiment_state(ckpt_series)
    # The rest stay on the devices: `restore` refuses a value of another type than the live one.
    values = jax.tree.map(
        lambda x: copy_in_place(x) if trees.is_concrete(x) else x, dict(live.items())
    )
    if "experiment_module" in values:
        values["experiment_module"] = jax.tree.map(
            trees.to_host, live.experiment_module.snapshot_state()
        )
    series = utils.GLOBAL_CHECKPOINT_DICT[ckpt_series]
    number = series.history[-1].id + 1 if series.history else 0
    snapshot = type(live)(values)
    history = [*series.history, utils.SnapshotNT(number, snapshot)]
    kept = history[-self._max_checkpoints_to_keep :]
    utils.GLOBAL_CHECKPOINT_DICT[ckpt_series] = series._replace(history=kept)
