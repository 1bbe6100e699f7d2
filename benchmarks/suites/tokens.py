"""Tokens a second, from JSONL shards through a real tokenizer, to packed rows."""

import itertools
import pathlib
import tempfile
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

import prefetch
from benchmarks import corpus, harness, peers
from benchmarks.harness import OURS, Column, Settings, Source, Workload

PEERS = ("grain", "datasets")
_RATE = Column("Tokens a second", more_is_better=True)
_LENGTH = 2048
_FIELDS = ("tokens", "tokens_segment_ids", "tokens_positions")


def workloads(settings: Settings) -> Iterator[Workload]:
    shards = settings.size(4, 2)
    tokenize = corpus.train_tokenizer(corpus.documents())
    documents = itertools.cycle(corpus.documents())
    with tempfile.TemporaryDirectory() as directory:
        paths = [f"{directory}/{shard:04}.jsonl" for shard in range(shards)]
        count = 0
        for path in paths:
            texts = list(itertools.islice(documents, settings.fixed(5000, 20)))
            corpus.write_shard(pathlib.Path(path), texts)
            count += sum(map(len, tokenize(texts)))

        def digest(source: Source) -> int:
            """Of the full rows, in order: the runners differ over a last one that is not."""
            crc = 0
            for row in itertools.islice(source(), count // _LENGTH):
                crc = zlib.crc32(np.array([row[field] for field in _FIELDS], np.int32), crc)
            return crc

        def workload(parser: str, read: corpus.Reader) -> Workload:
            return Workload(
                f"From JSONL shards to rows, parsed by {parser}",
                [_RATE],
                ours={
                    OURS: lambda: _ours(paths, read, tokenize, workers=2),
                    "prefetch, no workers": lambda: _ours(paths, read, tokenize, workers=0),
                    "prefetch, one text at a time": lambda: _one_by_one(paths, read, tokenize),
                },
                peers=peers.runners(settings, PEERS, "rows", paths, read, tokenize, _LENGTH),
                references={
                    "NumPy by hand, with no resume": lambda: _by_hand(paths, read, tokenize)
                },
                measure=harness.whole_pass(_RATE, count),
                digest=digest,
                with_baseline=(),
                notes={"Tokens": f"{count:,}"},
            )

        yield workload("Python", corpus.read_shard)
        if peers.installed(settings, ["datasets"]):
            yield workload("Arrow", corpus.read_shard_with_arrow)


def _ours(
    paths: Sequence[str], read: corpus.Reader, tokenize: corpus.Tokenize, workers: int
) -> prefetch.Pipeline[corpus.Row]:
    batches = prefetch.Pipeline(paths).flat_map(read).batch(corpus.TEXTS_AT_ONCE)
    tokens = batches.map(lambda texts: {"tokens": tokenize(texts)}, workers=workers)
    return tokens.unbatch().chunk(_LENGTH)


def _one_by_one(
    paths: Sequence[str], read: corpus.Reader, tokenize: corpus.Tokenize
) -> prefetch.Pipeline[corpus.Row]:
    texts = prefetch.Pipeline(paths).flat_map(read)
    return texts.map(lambda text: {"tokens": tokenize([text])[0]}).chunk(_LENGTH)


def _by_hand(
    paths: Sequence[str], read: corpus.Reader, tokenize: corpus.Tokenize
) -> Iterator[corpus.Row]:
    cut = corpus.RowCutter(tokenize, _LENGTH)
    texts = itertools.chain.from_iterable(map(read, paths))
    for group in iter(lambda: list(itertools.islice(texts, corpus.TEXTS_AT_ONCE)), []):
        fields = cut(group)
        for row in zip(*fields.values()):
            yield dict(zip(fields, row))
