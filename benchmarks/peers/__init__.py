"""A module for each peer, with its best way to do each job. Each places batches on a thread.

The jobs, of which a peer has those that it offers:

- `hand_over(source, size)`: the items of a generator, through a buffer.
- `transfer(source)`: batches in pmap's layout, to the devices.
- `gather(arrays, size, threads)`: shuffled batches for ever, each read with one index.
- `one_by_one(dataset, size)`: the same, with a read for each example.
- `split(arrays, indices, size)`: one shuffled epoch of those rows, on the host.
- `Processes(dataset, size, workers)`: the same on processes, with `epoch()` and `for_ever()`.
- `jpeg_crops(dataset, size)`, `shifts(dataset, size)`: the work of `crops`, by its own operations.
- `random_map(records, fn)`: `fn(record, rng)` for each, with a generator of its own.
- `rows(paths, read, tokenize, length)`: rows of tokens from JSONL shards.
- `Records(paths, size)`: batches of texts from JSONL shards, with a state.
"""

import functools
import importlib
import importlib.util
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from benchmarks.harness import Settings, Source

TF_DATA = "tf.data"
NAMES = (TF_DATA, "grain", "torch", "torchdata", "spdl", "flax", "jaxline", "datasets")


def installed(settings: Settings, names: Iterable[str]) -> list[str]:
    chosen = [name for name in names if name in settings.peers]
    return [name for name in chosen if importlib.util.find_spec(_package(name))]


def module(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_package(name)}")


def _package(name: str) -> str:
    return "tensorflow" if name == TF_DATA else name


def runners(
    settings: Settings, names: Iterable[str], job: str, *arguments: Any
) -> dict[str, Source]:
    """The function named `job` of each of these peers that is installed, given its arguments."""
    return {
        name: functools.partial(getattr(module(name), job), *arguments)
        for name in installed(settings, names)
    }
