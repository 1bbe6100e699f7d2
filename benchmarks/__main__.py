"""Runs the suites, prints their tables, and updates the JSON file and the chart."""

import contextlib
import dataclasses
import gc
import importlib
import importlib.metadata
import json
import os
import pathlib
import platform
import time
import traceback
from collections.abc import Sequence
from typing import Any

import jax
from absl import app, flags, logging

from benchmarks import baseline, harness, peers, remote, suites, tables

ONLY = flags.DEFINE_list("only", None, f"Suites to run, of: {', '.join(suites.ALL)}.")
GPU = flags.DEFINE_bool("gpu", False, f"Run the suites {', '.join(suites.ON_GPU)}.")
PEERS = flags.DEFINE_list("peers", list(peers.NAMES), "Peers to run, where they are installed.")
BASELINE = flags.DEFINE_string("baseline", None, "A git revision to run beside the present code.")
SCALE = flags.DEFINE_integer("scale", 1, "Sizes, as a multiple of the usual.", 1)
ROUNDS = flags.DEFINE_integer("rounds", None, "Turns for each runner, if not the suite's own.", 1)
SMOKE = flags.DEFINE_bool("smoke", False, "Tiny sizes and one round, to see that it all runs.")
JSON = flags.DEFINE_string("json", None, "The results to update; empty for none.")
CHART = flags.DEFINE_string("chart", None, "Where to draw them; empty for nowhere.")
FASHION_MNIST = flags.DEFINE_string(
    "fashion_mnist", "/usr/share/datasets/fashion-mnist", "Its directory."
)

LEGEND = (
    "Figures are medians. In brackets is the advantage of the first row: above 1x, it is better."
)


class Record:
    """The results from one machine, saved after each workload."""

    def __init__(self, path: str, machine: str) -> None:
        self._path = path
        self._machine = machine
        self._results: dict[str, Any] = {}
        if path and os.path.exists(path):
            saved = json.loads(pathlib.Path(path).read_text())
            if saved["machine"] == machine:
                self._results = saved["workloads"]

    def add(self, result: harness.Result) -> None:
        self._results[result["title"]] = {**result, "scale": SCALE.value, "versions": _versions()}
        if self._path:
            saved = {"machine": self._machine, "workloads": self._results}
            pathlib.Path(self._path).write_text(json.dumps(saved, indent=1) + "\n")

    def draw(self, path: str) -> None:
        importlib.import_module("benchmarks.chart").draw(self._results, self._machine, path)


def main(_: Sequence[str]) -> int:
    logging.set_verbosity(logging.ERROR)
    # In the environment, so that subprocesses have them too. Two processes may share a GPU.
    os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax.config.update("jax_disable_most_optimizations", SMOKE.value)
    settings = harness.Settings(SCALE.value, SMOKE.value, tuple(PEERS.value), FASHION_MNIST.value)
    chosen = _chosen_suites()
    devices = jax.local_devices()
    machine = f"{harness.cores()} cores, {len(devices)} {devices[0].device_kind} devices"
    print(machine, _versions(), LEGEND, sep="\n")
    json_path, chart_path = _outputs()
    record = Record(json_path, machine)
    failed = []
    with contextlib.ExitStack() as stack:
        earlier = None
        if BASELINE.value:
            earlier = stack.enter_context(baseline.running(BASELINE.value))
        for suite in chosen:
            began = time.perf_counter()
            try:
                _run_suite(suite, settings, earlier, record)
            except Exception:  # The other suites' figures are still worth having.
                traceback.print_exc()
                failed.append(suite)
            gc.collect()
            print(f"\n({suite} took {time.perf_counter() - began:.0f} s)", flush=True)
    if chart_path:
        record.draw(chart_path)
    if failed:
        print(f"\nFailed: {', '.join(failed)}")
    return bool(failed)


def _run_suite(
    suite: str, settings: harness.Settings, earlier: remote.Remote | None, record: Record
) -> None:
    for workload in suites.workloads(suite, settings):
        contestants = {}
        if earlier is not None and workload.with_baseline:
            baseline.enter(earlier, suite, workload.title, dataclasses.replace(settings, peers=()))
            contestants = {name: baseline.Earlier(earlier, name) for name in workload.with_baseline}
        rounds = ROUNDS.value or settings.fixed(workload.rounds, 1)
        gc.collect()
        gc.freeze()  # So that no runner pays to scan what the others have imported.
        result = harness.compare(workload, rounds, contestants, BASELINE.value)
        gc.unfreeze()
        if settings.scale > 1:
            result["title"] += f", at {settings.scale} times the size"
        print(f"\n{tables.markdown(result)}", flush=True)
        record.add(result)


def _chosen_suites() -> Sequence[str]:
    for given, known in ((ONLY.value or (), suites.ALL), (PEERS.value, peers.NAMES)):
        unknown = [name for name in given if name not in known]
        if unknown:
            raise app.UsageError(f"There is no {unknown[0]}. Choose from {', '.join(known)}.")
    if GPU.value and not SMOKE.value and jax.default_backend() == "cpu":
        raise app.UsageError("JAX found no accelerator. To try --gpu on CPU, add --smoke.")
    if ONLY.value:
        return ONLY.value
    if GPU.value:
        return suites.ON_GPU
    if jax.default_backend() == "cpu" and not SMOKE.value:
        return [name for name in suites.ALL if name != "resnet"]
    return suites.ALL


def _outputs() -> tuple[str, str]:
    """The published files hold figures from CPU, and a trial run must leave them alone."""
    if SMOKE.value:
        return JSON.value or "", CHART.value or ""
    if jax.default_backend() != "cpu":
        defaults = (f"benchmarks/results-{jax.default_backend()}.json", "")
    elif JSON.value is None:
        defaults = ("benchmarks/results.json", "docs/chart.png")
    else:
        defaults = ("", "")
    json_path = defaults[0] if JSON.value is None else JSON.value
    chart_path = defaults[1] if CHART.value is None else CHART.value
    return json_path, chart_path


def _versions() -> str:
    found = [f"Python {platform.python_version()}"]
    for name in ("jax", "numpy", "tensorflow", "tensorflow-cpu", *peers.NAMES[1:]):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{name} {importlib.metadata.version(name)}")
    return ", ".join(found)


if __name__ == "__main__":
    app.run(main)
