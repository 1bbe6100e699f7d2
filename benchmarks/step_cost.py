"""The host time that input adds to a step, beyond the same loop on a batch already placed."""

import collections
import functools
import itertools
import statistics
import time
import zlib

import grain
import jax
import jax.numpy as jnp
import numpy as np
from absl import flags
from flax import jax_utils
from jaxline import utils as jaxline_utils
from spdl.pipeline import PipelineBuilder
from torchdata import nodes

import prefetch
from benchmarks import harness, peers

WARM_UP = 4


def workloads(scale):
    rng = np.random.default_rng(0)

    def images():
        return {"image": rng.integers(0, 256, (128 * scale, 224, 224, 3), np.uint8)}

    def tokens():
        return {f"{i}": rng.integers(0, 999, (64 * scale, 128), np.int32) for i in range(16)}

    steps = 40 if scale == 1 else 8
    yield _workload("Host time per step, images", [images(), images()], 0.02 * scale, steps)
    yield _workload("Host time per step, 16 leaves", [tokens(), tokens()], 0.01 * scale, steps * 2)


def _workload(title, batches, seconds, steps):
    sharded = [prefetch.shard(batch) for batch in batches]
    resident = prefetch.to_device(sharded[0])
    sharding = jax.tree.leaves(resident)[0].sharding
    put = functools.partial(jax.device_put, device=sharding)
    real = flags.FLAGS.real_step or jax.default_backend() != "cpu"
    step = _real_step(resident, seconds) if real else jax.pmap(_touch)

    def source(batches=sharded):
        # Longer than what is timed, so that every timed step pays for a refill.
        return itertools.islice(itertools.cycle(batches), WARM_UP + steps + 8)

    def ours():
        rows = len(jax.tree.leaves(batches)[0])
        padded = prefetch.Pipeline(lambda: source(batches)).pad_and_mask(rows)
        # The peers get batches that are ready, and no mask.
        return padded.shard().map(lambda b: {k: b[k] for k in batches[0]}).prefetch_to_device()

    runners = {
        harness.OURS: ours,
        "inline device_put": lambda: map(put, source()),
        "jaxline and flax": lambda: jax_utils.prefetch_to_device(
            jaxline_utils.py_prefetch(source), 2
        ),
        "grain": lambda: grain.experimental.device_put(peers.GrainSource(source), sharding),
        "torchdata": lambda: peers.run_torchdata(
            nodes.Mapper(nodes.IterableWrapper(source()), put), 2
        ),
        "spdl": lambda: peers.run_spdl(PipelineBuilder().add_source(source()).pipe(put), 2, 1),
    }
    names, busy = {runner: name for name, runner in runners.items()}, collections.defaultdict(list)

    def per_step(batches):
        times, batches = [], iter(batches)
        for _ in range(WARM_UP + steps):
            began = time.perf_counter()
            batch = next(batches)
            step(batch).block_until_ready()
            times.append(time.perf_counter() - began)
            if not real:
                time.sleep(seconds)
        collections.deque(batches, maxlen=0)
        return statistics.mean(times[WARM_UP:])

    def measure(runner):
        alone = per_step(itertools.repeat(resident, WARM_UP + steps))
        fed = per_step(runner())
        if real:
            busy[names[runner]].append(alone / fed)
            workload.notes["device busy"] = {
                n: f"{statistics.median(b):.0%}" for n, b in busy.items()
            }
        return (fed - alone) * 1e3

    def digest(runner):
        return [[zlib.crc32(np.asarray(x)) for x in jax.tree.leaves(b)] for b in runner()]

    workload = harness.Workload(title, "ms", runners, measure, digest)
    return workload


def _touch(batch):
    return sum(leaf.ravel()[0].astype(jnp.float32) for leaf in jax.tree.leaves(batch))


def _real_step(batch, seconds):
    """Matrix products that depend on the batch, as many as take about `seconds`."""
    width = 128 if jax.default_backend() == "cpu" else 2048

    def build(count):
        def step(batch):
            x = jnp.full((width, width), _touch(batch))
            return jax.lax.fori_loop(0, count, lambda _, x: jnp.tanh(x @ x), x).sum()

        return jax.pmap(step)

    trial = build(10)
    trial(batch).block_until_ready()
    began = time.perf_counter()
    trial(batch).block_until_ready()
    return build(max(1, round(10 * seconds / (time.perf_counter() - began))))
