"""Time to an epoch's first batch, and peak memory, on the JPEG workload. Each run is a process."""

import collections
import contextlib
import functools
import importlib
import json
import select
import statistics
import subprocess
import sys
import time

import numpy as np
import psutil

import prefetch
from benchmarks import data, harness

RUNNERS = (harness.OURS, "torch", "torch, persistent workers")


def workloads(scale):
    results = collections.defaultdict(list)

    def first_batch(run):
        results[run].append(result := run())
        return result["first"]

    runners = {name: functools.partial(_run, name, scale) for name in RUNNERS}
    digest = functools.cache(lambda run: run()["digest"])
    yield harness.Workload("JPEG: time to the first batch", "ms", runners, first_batch, digest)
    # From the same runs.
    yield harness.Workload(
        "JPEG: peak memory", "MB", runners, lambda r: results[r].pop()["peak"], digest
    )


def _run(name, scale):
    command = [sys.executable, "-m", "benchmarks.start_up", name, str(scale)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        child.stdout.readline()
        process = psutil.Process(child.pid)
        before = peak = _memory(process)
        print(file=child.stdin, flush=True)
        while not select.select([child.stdout], [], [], 0.02)[0]:
            peak = max(peak, _memory(process))
        child.stdout.readline()
        return {**json.loads(child.communicate("\n")[0]), "peak": (peak - before) / 1e6}


def _memory(process):
    """Proportional set size, which counts the pages that forked workers share only once."""
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            info = each.memory_full_info()
            total += getattr(info, "pss", info.uss)
    return total


def _child(name, scale):
    dataset = data.Jpegs(640 * scale)
    if name == harness.OURS:
        loader = prefetch.DataLoader(dataset, 64, shuffle=True, num_workers=2)
        runner = loader.prefetch_to_device(sharding=harness.row_sharding()).iterate
    else:
        runner = importlib.import_module("benchmarks.torch_peer").loader(
            dataset, 64, 2, persistent_workers="persistent" in name
        )
    harness.put(np.stack([dataset[0][0]] * 8))  # Starts JAX.
    input("\n")
    collections.deque(runner(), maxlen=1)
    input("\n")
    digest, firsts = harness.rows_digest(runner), []
    for _ in range(3):
        began = time.perf_counter()
        batches = runner()
        next(batches)[0].block_until_ready()
        firsts.append((time.perf_counter() - began) * 1e3)
        batches.close()
        time.sleep(0.5)  # Lets workers that live on finish what they had begun.
    print(json.dumps({"first": statistics.median(firsts), "digest": digest}))


if __name__ == "__main__":
    _child(sys.argv[1], int(sys.argv[2]))
