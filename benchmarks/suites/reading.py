"""Records a second from JSON Lines and Parquet, beside Hugging Face's streaming."""

import functools
import itertools
import json
import pathlib
import tempfile
import zlib
from collections.abc import Iterator

import prefetch
from benchmarks import corpus, harness, peers
from benchmarks.harness import OURS, Column, Settings, Source, Workload

_RATE = Column("Records a second", more_is_better=True)
_SHARDS = 4


def workloads(settings: Settings) -> Iterator[Workload]:
    count = settings.size(25_000, 20)
    texts = list(itertools.islice(itertools.cycle(corpus.documents()), count))
    for name, suffix in corpus.SUFFIXES.items():
        with tempfile.TemporaryDirectory() as directory:
            paths = [f"{directory}/{shard:04}{suffix}" for shard in range(_SHARDS)]
            for path in paths:
                corpus.write_shard(pathlib.Path(path), texts)
            yield Workload(
                f"Reading {name}",
                [_RATE],
                ours={OURS: functools.partial(prefetch.read, paths)},
                peers=peers.runners(settings, ["datasets"], "records", paths),
                references={},
                measure=harness.whole_pass(_RATE, count * _SHARDS),
                digest=_digest,
                with_baseline=(),
            )


def _digest(source: Source) -> int:
    return zlib.crc32(json.dumps(list(source())).encode())
