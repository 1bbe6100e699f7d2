"""The cost of resuming deep in a corpus of shards. Each resume is in a new process.

Reading ten million records with each library would take many minutes. So while the states are made,
each shard before the depth holds one record, and it is full only when they are resumed. The batch
after a resume must still be the one that the first run would have given next.
"""

import functools
import itertools
import json
import operator
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import psutil

import prefetch
from benchmarks import corpus, peers, remote
from benchmarks.harness import OURS, Column, Figures, Settings, Workload
from benchmarks.suites import tokens

_WAIT = Column("First batch, ms", more_is_better=False)
_STATE = Column("State, bytes", more_is_better=False, compared=False)
_MEMORY = Column("Memory, MB more", more_is_better=False, compared=False)
_PEERS = (*tokens.PEERS, peers.TF_DATA)
_READ = "prefetch, read"
_SIZE = 4
_LAST_SHARDS = 8


class Records:
    """This library's form of a peer's `Records`."""

    def __init__(self, paths: Sequence[str], size: int) -> None:
        texts = prefetch.Pipeline(paths).interleave(corpus.read_shard, cycle=4)
        self._pipeline = texts.batch(size, collate_fn=list)

    def start(self, state: Any = None) -> Iterator[list[str]]:
        self._stream = self._pipeline.iterate(state)
        return self._stream

    def state(self) -> Any:
        return self._stream.state()


class FileRecords(Records):
    """The same, through `read`."""

    def __init__(self, paths: Sequence[str], size: int) -> None:
        texts = prefetch.read(paths).map(operator.itemgetter("text"))
        self._pipeline = texts.batch(size, collate_fn=list)


class Checkpoint(NamedTuple):
    library: str
    paths: list[str]
    state: str
    next_batch: list[str]


def workloads(settings: Settings) -> Iterator[Workload]:
    per_shard = settings.fixed(10_000, 40)
    for title, passed, suffix, ours, rivals in (
        ("Resume, 1 million records in", 100, ".jsonl", OURS, _PEERS),
        ("Resume, 10 million records in", 1000, ".jsonl", OURS, _PEERS),
        ("Resume reading JSON Lines, 10 million records in", 1000, ".jsonl", _READ, ["datasets"]),
        ("Resume reading Parquet, 10 million records in", 1000, ".parquet", _READ, ["datasets"]),
    ):
        names = [ours, *peers.installed(settings, rivals)]
        passed = settings.size(passed, passed // 100)
        with tempfile.TemporaryDirectory() as directory:
            saved = _save(names, pathlib.Path(directory), suffix, passed, per_shard)
            yield Workload(
                title,
                [_WAIT, _STATE, _MEMORY],
                ours={OURS: saved.pop(ours)},
                peers=saved,
                references={},
                measure=functools.partial(remote.call_once, _resume),
                digest=lambda checkpoint: None,
                rounds=2,
                with_baseline=(),
            )


def _records(library: str) -> Callable[[Sequence[str], int], Records]:
    return {OURS: Records, _READ: FileRecords}.get(library) or peers.module(library).Records


def _save(
    libraries: Sequence[str], directory: pathlib.Path, suffix: str, passed: int, per_shard: int
) -> dict[str, Checkpoint]:
    """Stops each library two and a half shards beyond the `passed` ones."""
    texts = list(itertools.islice(itertools.cycle(corpus.documents()), per_shard))
    paths = [directory / f"{shard:05}{suffix}" for shard in range(passed + _LAST_SHARDS)]
    corpus.write_shard(paths[0], texts[:1])
    for path in paths[1:passed]:
        path.hardlink_to(paths[0])
    for path in paths[passed:]:
        corpus.write_shard(path, [f"{path.name}:{i} {text}" for i, text in enumerate(texts)])

    names = [str(path) for path in paths]
    saved = {}
    for library in libraries:
        records = _records(library)(names, _SIZE)
        batches = records.start()
        for _ in range((passed + per_shard * 5 // 2) // _SIZE):
            next(batches)
        state = json.dumps(records.state())
        saved[library] = Checkpoint(library, names, state, next(batches))
    corpus.write_shard(paths[0], texts)  # And with it, every link to it.
    return saved


def _resume(checkpoint: Checkpoint) -> Figures:
    make_records = _records(checkpoint.library)
    next(make_records(checkpoint.paths[-1:], _SIZE).start())  # Gets every import done, untimed.
    before = psutil.Process().memory_info().rss
    began = time.perf_counter()
    batches = make_records(checkpoint.paths, _SIZE).start(json.loads(checkpoint.state))
    first = next(batches)
    seconds = time.perf_counter() - began
    assert first == checkpoint.next_batch
    return {
        _WAIT.name: seconds * 1e3,
        _STATE.name: len(checkpoint.state),
        _MEMORY.name: (psutil.Process().memory_info().rss - before) / 1e6,
    }
