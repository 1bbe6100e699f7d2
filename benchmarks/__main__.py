"""Runs every workload, prints the ratios, and updates the JSON file and the chart."""

import contextlib
import importlib
import importlib.metadata
import json
import os
import pathlib
import platform

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")

import jax
from absl import app, flags, logging

from benchmarks import harness

SUITES = {
    "step_cost": "step_cost.workloads",
    "hand_over": "hand_over.workloads",
    "loading": "loading.workloads",
    "training": "loading.training",
    "start_up": "start_up.workloads",
    "python_map": "python_map.workloads",
    "sequences": "sequences.workloads",
}
PACKAGES = ("jax", "numpy", "jaxline", "flax", "grain", "torch", "torchdata", "spdl")

ONLY = flags.DEFINE_multi_enum("only", list(SUITES), list(SUITES), "Suites to run.")
SCALES = flags.DEFINE_multi_integer("scale", [1, 10], "Sizes, as multiples of the usual.")
ROUNDS = flags.DEFINE_integer("rounds", None, "Turns for each runner: 5, or 1 at a larger size.")
JSON = flags.DEFINE_string("json", "benchmarks/results.json", "The results to update.")
CHART = flags.DEFINE_string("chart", "docs/chart.png", "Where to draw them; empty for nowhere.")
flags.DEFINE_bool("real_step", False, "Compute in place of sleeping, as always on an accelerator.")
flags.DEFINE_string("fashion_mnist", "/usr/share/datasets/fashion-mnist", "Its directory.")


def versions():
    found = {"python": platform.python_version()}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return " ".join(f"{name}={version}" for name, version in found.items())


def main(_):
    logging.set_verbosity(logging.ERROR)
    devices = jax.local_devices()
    machine = f"{os.cpu_count()} cores, {len(devices)} {devices[0].device_kind} devices"
    path, results = pathlib.Path(JSON.value), {"machine": machine, "workloads": {}}
    if path.exists() and (earlier := json.loads(path.read_text()))["machine"] == machine:
        results = earlier
    print(machine, versions(), sep="\n")
    for scale in SCALES.value:
        for suite in ONLY.value:
            module, function = SUITES[suite].split(".")
            for workload in getattr(importlib.import_module(f"benchmarks.{module}"), function)(
                scale
            ):
                result = harness.compare(workload, ROUNDS.value or (5 if scale == 1 else 1))
                print(f"\n[size x{scale}] {harness.table(result)}", flush=True)
                result |= {"scale": scale, "versions": versions()}
                results["workloads"][f"{workload.title} x{scale}"] = result
                path.write_text(json.dumps(results, indent=1) + "\n")
    if CHART.value:
        importlib.import_module("benchmarks.chart").draw(results, CHART.value)


if __name__ == "__main__":
    app.run(main)
