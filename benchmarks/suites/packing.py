"""Packing beside grain's packers, and the padding that `bucket` saves."""

import functools
import zlib
from collections.abc import Iterator

import numpy as np

import prefetch
from benchmarks import harness, peers
from benchmarks.corpus import Row
from benchmarks.harness import OURS, Column, Settings, Source, Workload

_LENGTH = 512
_SIZES = [32, 64, 128, 256, 512]
_RATE = Column("Tokens a second", more_is_better=True)


def workloads(settings: Settings) -> Iterator[Workload]:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(55), 1.0, settings.size(10_000, 100)).astype(int)
    lengths = lengths.clip(1, _LENGTH)
    examples = [{"tokens": np.full(n, i + 1, np.int32)} for i, n in enumerate(lengths)]

    ours: dict[str, Source] = {OURS: lambda: prefetch.Pipeline(examples).pack(_LENGTH)}
    rivals: dict[str, Source] = {}
    if peers.installed(settings, ["grain"]):
        for kind, bins in (("FirstFit", 1024), ("BestFit", 128)):
            packed = functools.partial(peers.module("grain").packed, examples, _LENGTH, kind, bins)
            rivals[f"grain, {kind}, {bins} bins"] = packed
    names = {runner: name for name, runner in (ours | rivals).items()}
    notes = _padding(examples)

    def digest(runner: Source) -> int:
        tokens = np.concatenate([row["tokens"] for row in runner()])
        notes[f"Fill of {names[runner]}"] = f"{np.mean(tokens > 0):.2%}"
        return zlib.crc32(np.bincount(tokens)[1:])

    measure = harness.whole_pass(_RATE, lengths.sum())
    yield Workload("Packing", [_RATE], ours, rivals, {}, measure, digest, notes=notes)


def _padding(examples: list[Row]) -> dict[str, str]:
    source = prefetch.Pipeline(examples)
    longest = prefetch.Collate({"tokens": "pad"})
    sized = prefetch.Collate({"tokens": prefetch.Pad(_SIZES)})
    ways = {
        "batch, to the longest": source.batch(32, collate_fn=longest),
        "batch, to five sizes": source.batch(32, collate_fn=sized, pad_last=True),
        "bucket, to five sizes": source.bucket(
            lambda example: len(example["tokens"]), _SIZES, 32, collate_fn=sized, pad_last=True
        ),
    }
    real = sum(len(example["tokens"]) for example in examples)
    return {
        f"Padding with {name}": f"{1 - real / sum(batch['tokens'].size for batch in batches):.1%}"
        for name, batches in ways.items()
    }
