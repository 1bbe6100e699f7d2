"""Helpers that several test files share."""

import jax
import numpy as np

from prefetch import ArrayDataset, DataLoader, Pipeline
from prefetch._devices import pinning
from prefetch._devices.mesh import on_device
from prefetch._devices.placement import Placement, Placer
from prefetch._devices.staging import StagingMemory
from prefetch._devices.transfer import Owner
from tests import support
from tests.support import DEVICES

P = jax.P
MESH = support.mesh((-1, 2 - DEVICES % 2), ("data", "model"))
TARGETS = {
    "pmap": None,
    "device": jax.devices()[-1],
    "rows": jax.NamedSharding(MESH, P("data")),
    "both axes": jax.NamedSharding(MESH, P("data", "model")),
    "replicated": jax.NamedSharding(MESH, P()),
}


LAST = on_device(jax.devices()[-1])
MB = 2**20
DATA = np.arange(96 * MB // 32, dtype=np.int32).reshape(96, -1)  # 8 rows are 1 MiB.


def gathered(size=16, **options):
    return DataLoader(ArrayDataset(DATA), size, **options)


def generated(size=16):
    return Pipeline(lambda: iter(DATA.reshape(-1, size, DATA.shape[1])))


def one_by_one(parts):
    for part in parts:
        part()


class Stage:
    """What a device stage holds."""

    def __init__(self, private=False, run_parts=one_by_one, is_cancelled=lambda: False):
        device = pinning.device_to_pin_for(jax.devices())
        self.memory = StagingMemory(run_parts, is_cancelled, device)
        owner = Owner.PROMISED if private else Owner.CALLER
        self.place = Placer(Placement(None, jax.devices()[0]), self.memory, owner=owner)


def refilled(count, size=MB):
    array = np.empty(size, np.uint8)
    for i in range(count):
        array[...] = i
        yield array


def wrong_batches(transfers):
    return sum((each.finish() != i).any() for i, each in enumerate(transfers))
