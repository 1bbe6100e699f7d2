"""Helpers that several test files share."""

import copy
import dataclasses
import pickle
from typing import Any, NamedTuple

import jax
import numpy as np
import pytest

from prefetch import Collate
from prefetch._batch.batcher import Batcher
from prefetch._memory.memory import ORDINARY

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


def examples_of(lengths):
    return [
        {"id": i + 1, "t": [i + 1] * length, "name": f"n{i + 1}"}
        for i, length in enumerate(lengths)
    ]


def ids_of(examples):
    return np.array([example["id"] for example in examples])


def popping(examples):
    return {"id": np.array([example.pop("id") for example in examples]), "scale": np.ones(3)}


CALLS = []  # In a module, where the calls to a copy of the collator would count too.


def counted(collate):
    CALLS.clear()
    return lambda examples: CALLS.append(list(examples)) or collate(examples)


def padded(collate, examples, real):
    return Batcher(collate, False, True).padded(examples, real, ORDINARY)


def pad_last(collate, examples, size):
    return padded(collate, examples, np.arange(size) < len(examples))


def mask_of(batch):
    return (batch["mask"] if isinstance(batch, dict) else batch[1]) > 0


def scaled(examples):
    """Rows in which no value of an example is left."""
    return ids_of(examples)[:, None] / 7 + np.arange(3) + 0.01


ONES = np.ones(2)
