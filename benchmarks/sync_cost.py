"""What `sync_hosts` adds to each step, between CPU processes on loopback."""

import socket
import statistics
import subprocess
import sys
import time

import jax
import numpy as np

import prefetch

STEPS = 300


def run_host(address, count, index):
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        count,
        index,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    plain = prefetch.Pipeline([{"x": np.ones((64, 128))}] * STEPS).pad_and_mask(64)

    def per_step(pipeline):
        began = time.perf_counter()
        assert sum(1 for _ in pipeline) == STEPS
        return (time.perf_counter() - began) / STEPS * 1e3

    costs = [per_step(plain.sync_hosts()) - per_step(plain) for _ in range(6)][1:]
    if index == 0:
        spread = f"{min(costs):.2f} to {max(costs):.2f}"
        print(f"{count} hosts: {statistics.median(costs):.2f} ms a step ({spread})")


def launch(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "benchmarks.sync_cost", address, str(count)]
    hosts = [subprocess.Popen([*command, str(index)]) for index in range(count)]
    assert [host.wait() for host in hosts] == [0] * count


if __name__ == "__main__":
    if sys.argv[1:]:
        run_host(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        launch(2)
        launch(4)
