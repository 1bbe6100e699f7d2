"""Helpers that several test files share."""

import copy
import dataclasses
import pickle
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from prefetch import Collate

X = np.arange(1, 7).reshape(3, 2)
PADDED = X.tolist() + [[0, 0]] * 5

CLONES = {"pickle": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy}
clones = pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Audio:
    wave: Any
    rate: int = dataclasses.field(metadata={"static": True})


class Pair(NamedTuple):
    x: Any
    y: Any


def collate(mode, *values):
    return Collate({"x": mode})([{"x": value} for value in values])


ONES = np.ones(2)
