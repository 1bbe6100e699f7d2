"""Helpers that several test files share."""

import json

import numpy as np

from prefetch import ArrayDataset, DataLoader
from tests import support
from tests.support import DEVICES, read, via_json


class Item:
    pass


def row(i):
    return np.full(DEVICES, i)


def fail(error):
    raise error


SAVED = json.loads((support.ROOT / "tests" / "states_v1.json").read_text())
SAVED_2 = json.loads((support.ROOT / "tests" / "states_v2.json").read_text())


def state_after(pipeline, n):
    with iter(pipeline) as stream:
        read(stream, n)
        return via_json(stream.state())


def loader(n=20, batch_size=2, shuffle=True, **options):
    return DataLoader(ArrayDataset(np.arange(n)), batch_size, shuffle, **options)
