"""What `sync_hosts` adds to each step, between CPU processes on loopback. It takes --hosts."""

import statistics
import time
from collections.abc import Iterable

import jax
import numpy as np
from absl import app

import prefetch
from examples import launcher

STEPS = 300


def run_host() -> None:
    launcher.join(devices=1)
    plain = prefetch.Pipeline([{"x": np.ones((64, 128))}] * STEPS).pad_and_mask(64)

    def per_step(pipeline: Iterable[object]) -> float:
        began = time.perf_counter()
        assert sum(1 for _ in pipeline) == STEPS
        return (time.perf_counter() - began) / STEPS * 1e3

    costs = [per_step(plain.sync_hosts()) - per_step(plain) for _ in range(6)][1:]
    if jax.process_index() == 0:
        spread = f"{min(costs):.2f} to {max(costs):.2f}"
        print(f"{jax.process_count()} hosts: {statistics.median(costs):.2f} ms a step ({spread})")


if __name__ == "__main__":
    app.run(lambda _: run_host() if launcher.is_host() else launcher.launch("-m", __spec__.name))
