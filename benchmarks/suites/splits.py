"""Splits, joins and tables, beside the plain arrays that they should be nearly as fast as."""

import functools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import prefetch
from benchmarks import harness, peers
from benchmarks.harness import OURS, Column, Settings, Source, Workload

_RATE = Column("Examples a second", more_is_better=True)
_BATCH = 256


def workloads(settings: Settings) -> Iterator[Workload]:
    yield _splits(settings)
    yield _table(settings)


def _splits(settings: Settings) -> Workload:
    """Every runner gives the rows whose id is below `count`."""
    count = settings.size(48_000, 40)
    rng = np.random.default_rng(0)
    ids = rng.permutation(count * 5 // 4)
    whole = (ids, rng.integers(0, 256, (len(ids), 28, 28), np.uint8))
    chosen = rng.permutation(np.flatnonzero(ids < count))
    plain, *halves = (
        prefetch.ArrayDataset(tuple(array[rows] for array in whole))
        for rows in (chosen, *np.array_split(chosen, 2))
    )
    return _workload(
        "A split of an array dataset",
        count,
        ours={
            OURS: _loader(lambda: prefetch.Subset(prefetch.ArrayDataset(whole), chosen)),
            "prefetch, two datasets joined": _loader(lambda: prefetch.ConcatDataset(halves)),
        },
        rivals=peers.runners(settings, ["torch"], "split", whole, chosen, _BATCH)
        | _tf_data(settings, whole, chosen),
        references={"A plain ArrayDataset": _loader(lambda: plain)},
        key=0,
    )


def _table(settings: Settings) -> Workload:
    """An id and four floats, beside one more column."""
    import pandas as pd

    count = settings.size(200_000, 40)
    ids = np.arange(count)
    floats = np.random.default_rng(0).random((4, count), np.float32)
    numbers = pd.DataFrame({"id": ids, **dict(zip("abcd", floats))})
    strings = numbers.assign(extra=[f"user {i}" for i in ids])

    def loader(table: pd.DataFrame) -> Source:
        return _loader(lambda: prefetch.ArrayDataset.from_table(table))

    def by_iloc() -> Iterator[Any]:
        order = np.random.default_rng(0).permutation(count)
        for start in range(0, count, _BATCH):
            rows = strings.iloc[order[start : start + _BATCH]]
            yield {name: column.to_numpy() for name, column in rows.items()}

    columns = {name: column.to_numpy() for name, column in strings.items()}
    return _workload(
        "A table with a column of strings",
        count,
        ours={
            OURS: loader(strings),
            "prefetch, with dates": loader(numbers.assign(extra=ids.astype("M8[s]"))),
        },
        rivals={"pandas, by iloc": by_iloc} | _tf_data(settings, columns, ids),
        references={"With numbers only": loader(numbers.assign(extra=ids))},
        key="id",
    )


def _tf_data(settings: Settings, arrays: Any, rows: np.ndarray) -> dict[str, Source]:
    """Built once, as our loaders are."""
    builders = peers.runners(settings, [peers.TF_DATA], "split", arrays, rows, _BATCH)
    return {name: build() for name, build in builders.items()}


def _loader(make: Callable[[], Any]) -> Source:
    """It is made in the untimed pass, since an earlier revision may lack what it takes."""
    return functools.cache(lambda: prefetch.DataLoader(make(), _BATCH, shuffle=True, seed=0))


def _workload(
    title: str,
    count: int,
    ours: dict[str, Source],
    rivals: dict[str, Source],
    references: dict[str, Source],
    key: int | str,
) -> Workload:
    def digest(runner: Source) -> int:
        return zlib.crc32(np.sort(np.concatenate([batch[key] for batch in runner()])))

    measure = harness.whole_pass(_RATE, count)
    return Workload(title, [_RATE], ours, rivals, references, measure, digest, 9, with_baseline=())
