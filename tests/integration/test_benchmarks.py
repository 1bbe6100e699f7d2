"""Every suite runs at a tiny size, and its runners deliver the same data. No figure is judged."""

import json

import pytest

from benchmarks import chart, harness, suites, tables
from tests import support
from tests.integration.support import FASHION_MNIST

# `python -m benchmarks`, as if nothing were installed beyond jax, flax, optax and torch.
BARE = """
import runpy, sys

for name in (
    "PIL cv2 datasets grain jaxline matplotlib psutil sklearn spdl tensorflow torchdata".split()
):
    sys.modules[name] = None
runpy.run_module("benchmarks", run_name="__main__")
"""


def smoke(tmp_path, *arguments):
    """The runners of each workload."""
    path = tmp_path / "results.json"
    support.python(*arguments, "--smoke", f"--json={path}", devices=2)
    workloads = json.loads(path.read_text())["workloads"]
    return {title: set(result["samples"]) for title, result in workloads.items()}


@pytest.mark.subprocess
def test_the_gpu_rows_need_only_flax_optax_and_torch(tmp_path):
    runners = smoke(tmp_path, "-c", BARE, "--gpu")
    assert {"154 MB from a generator", "154 MB through py_prefetch and double_buffer"} < set(
        runners
    )
    assert {"prefetch, double_buffer", "torch", "flax"} < runners["ResNet-50"]
    assert "grain" not in runners["ResNet-50"]


@pytest.mark.subprocess
def test_the_other_suites_run_and_are_charted(tmp_path):
    others = [name for name in suites.ALL if name not in suites.ON_GPU]
    image = tmp_path / "chart.png"
    options = [f"--fashion_mnist={FASHION_MNIST}", f"--chart={image}", "--peers=torchdata"]
    runners = smoke(tmp_path, "-m", "benchmarks", f"--only={','.join(others)}", *options)
    assert "torchdata" in runners["Fashion-MNIST, example by example"]
    assert image.read_bytes().startswith(b"\x89PNG")


@pytest.mark.subprocess
def test_tf_data_delivers_the_same_data(tmp_path):
    only = "--only=leaves,splits,images"
    runners = smoke(tmp_path, "-m", "benchmarks", only, "--peers=tf.data")
    assert len(runners) == 5 and all("tf.data" in names for names in runners.values())


def test_every_bar_of_the_chart_has_a_published_figure():
    published = json.loads((support.ROOT / "benchmarks" / "results.json").read_text())["workloads"]
    for title, column in chart.HEADLINES.values():
        assert published[title]["peers"]
        assert tables.columns_of(published[title])[column].compared


@pytest.mark.subprocess
def test_an_earlier_revision_takes_its_turns(tmp_path):
    runners = smoke(tmp_path, "-m", "benchmarks", "--only=packing", "--peers=", "--baseline=HEAD")
    assert runners == {"Packing": {"prefetch", "prefetch, at HEAD"}}


def made_up(digest):
    """Each runner is its own figure."""
    return harness.Workload(
        "Made up",
        [harness.Column("Rate", more_is_better=True), harness.Column("Wait", more_is_better=False)],
        ours={harness.OURS: 4},
        peers={"low": 2, "high": 16},
        references={},
        measure=lambda runner: {"Rate": runner, "Wait": runner},
        digest=digest,
    )


def test_each_column_is_compared_with_its_own_best_peer():
    table = tables.markdown(harness.compare(made_up(lambda runner: 0), 2, {}, ""))
    assert "| low | 2 (2.00x) | 2 (0.50x) |" in table
    assert "0.25x (0.25 to 0.25) high; 0.50x (0.50 to 0.50) low" in table


def test_runners_with_different_data_are_refused():
    with pytest.raises(ValueError, match="different data"):
        harness.compare(made_up(lambda runner: runner), 1, {}, "")
