"""Examples a second, from a shuffled dataset to batches on the devices."""

import functools
import time

import grain
import jax
import numpy as np
import torch

import prefetch
from benchmarks import data, harness, peers, torch_peer
from examples import model


def ours(dataset, size, workers, ahead=2):
    loader = prefetch.DataLoader(dataset, size, shuffle=True, num_workers=workers)
    return loader.prefetch_to_device(ahead, sharding=harness.row_sharding()).iterate


def workloads(scale):
    fashion = data.fashion_mnist(scale)
    yield _workload("Fashion-MNIST from memory", fashion, _in_memory(fashion))
    jpegs = data.Jpegs(640 * scale)
    yield _workload("JPEG decode and resize, 2 workers", jpegs, _on_workers(jpegs, 64, 2))
    reads = data.SlowReads(16_384 * scale)
    runners = _on_workers(reads, 64, 32)
    yield _workload("2 ms reads, 32 workers", reads, runners)


def training(scale):
    """One epoch of a small network, with every step waited for. The step shares the cores."""
    dataset = data.fashion_mnist(scale)
    everything = _in_memory(dataset)
    runners = {
        name: run for name, run in everything.items() if "," not in name or "example" in name
    }
    replicated = jax.NamedSharding(harness.row_sharding().mesh, jax.P())
    first = jax.device_put(model.start(model.init(jax.random.key(0), 784, 10)), replicated)

    @functools.partial(jax.jit, out_shardings=replicated)
    def step(state, images, labels):
        def loss(params):
            return model.cross_entropy(model.apply(params, images / 255), labels).mean()

        return model.update(state, jax.grad(loss)(state["params"]), 0.05)

    def measure(runner):
        began, state = time.perf_counter(), first
        for batch in runner():
            state = jax.block_until_ready(step(state, *batch))
        return time.perf_counter() - began

    measure(runners[harness.OURS])  # Compiles.
    yield harness.Workload("Training on Fashion-MNIST", "s", runners, measure, harness.rows_digest)


def _workload(title, dataset, runners):
    rate = harness.rate(len(dataset))
    return harness.Workload(title, "examples/s", runners, rate, harness.rows_digest)


def _in_memory(dataset, size=256):
    arrays = prefetch.ArrayDataset((dataset.x, dataset.y))

    def gather():
        order = np.random.default_rng(0).permutation(len(dataset))
        return (harness.put(dataset[order[i : i + size]]) for i in range(0, len(order), size))

    def torch_batched():
        sampler = torch.utils.data.BatchSampler(
            torch.utils.data.RandomSampler(dataset), size, False
        )
        for batch in torch.utils.data.DataLoader(dataset, None, sampler=sampler):
            yield harness.put(tuple(tensor.numpy() for tensor in batch))

    def grain_batched():
        indices = grain.MapDataset.source(peers.index_batches(len(dataset), size))
        batches = indices.map(dataset.__getitem__).to_iter_dataset(grain.ReadOptions(0, 0))
        return grain.experimental.device_put(batches, harness.row_sharding())

    def put_alone():
        return (harness.put(dataset[i : i + size]) for i in range(0, len(dataset), size))

    return {
        harness.OURS: ours(arrays, size, 0),
        "prefetch, example by example": ours(dataset, size, 0),
        "prefetch, no thread": ours(arrays, size, 0, ahead=0),
        "torch": torch_peer.loader(dataset, size, 0),
        "torch, 2 workers": torch_peer.loader(dataset, size, 2),
        "grain": peers.grain_loader(dataset, size, 0),
        "torchdata": peers.torchdata_loader(dataset, size, 0),
        "spdl": peers.spdl_loader(dataset, size, 1),
        "(NumPy gather by hand)": gather,
        "(device_put alone, no shuffle)": put_alone,
        "(torch, batched reads)": torch_batched,
        "(grain, batched reads)": grain_batched,
        "(torchdata, batched reads)": peers.torchdata_loader(dataset, size, 0, dataset.__getitem__),
        "(spdl, batched reads)": peers.spdl_loader(dataset, size, 1, dataset.__getitem__),
    }


def _on_workers(dataset, size, workers):
    return {
        harness.OURS: ours(dataset, size, workers),
        "torch": torch_peer.loader(dataset, size, workers),
        "grain": peers.grain_loader(dataset, size, workers),
        "torchdata": peers.torchdata_loader(dataset, size, workers),
        "spdl": peers.spdl_loader(dataset, size, workers),
    }
