"""Packing beside grain's packers, and the padding that `bucket` saves."""

import functools

import grain
import numpy as np

import prefetch
from benchmarks import harness

LENGTH, SIZES = 512, [32, 64, 128, 256, 512]


def workloads(scale):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(55), 1.0, 10_000 * scale).astype(int).clip(1, LENGTH)
    examples = [{"t": np.full(n, i + 1, np.int32)} for i, n in enumerate(lengths)]

    def packer(kind, bins):
        source = grain.MapDataset.source(examples).to_iter_dataset(grain.ReadOptions(0, 0))
        return kind(source, length_struct={"t": LENGTH}, num_packing_bins=bins)

    runners = {harness.OURS: lambda: prefetch.Pipeline(examples).pack(LENGTH)}
    for name in ("FirstFit", "BestFit"):
        for bins in (128, 1024):
            kind = getattr(grain.experimental, f"{name}PackIterDataset")
            runners[f"grain {name}, {bins} bins"] = functools.partial(packer, kind, bins)
    names, fills = {runner: name for name, runner in runners.items()}, {}

    def digest(runner):
        tokens = np.concatenate([row["t"] for row in runner()])
        fills[names[runner]] = f"{np.mean(tokens > 0):.2%}"
        return hash(np.bincount(tokens)[1:].tobytes())

    def padding(batches):
        return f"{1 - lengths.sum() / sum(batch['t'].size for batch in batches):.1%}"

    source, sized = prefetch.Pipeline(examples), prefetch.Collate({"t": prefetch.Pad(SIZES)})
    buckets = source.bucket(lambda e: len(e["t"]), SIZES, 32, collate_fn=sized, pad_last=True)
    shares = {
        "batch, to the longest": padding(
            source.batch(32, collate_fn=prefetch.Collate({"t": "pad"}))
        ),
        "batch, to five sizes": padding(source.batch(32, collate_fn=sized, pad_last=True)),
        "bucket, to five sizes": padding(buckets),
    }
    notes = {"fill": fills, "padding": shares}
    yield harness.Workload(
        "Packing", "tokens/s", runners, harness.rate(lengths.sum()), digest, notes
    )
