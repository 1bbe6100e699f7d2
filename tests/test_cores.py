import os

import pytest

from prefetch import _cores

QUOTAS = {
    "its own": ("0::/job/task", {"job/task/cpu.max": "250000 100000"}, 3),
    "one above": ("0::/job/task", {"job/task/cpu.max": "max 100000", "job/cpu.max": "5 10"}, 1),
    "a container's root": ("0::/not/mounted", {"cpu.max": "400000 100000"}, 4),
    "version 1": (
        "5:memory:/job\n2:cpu,cpuacct:/job",
        {"cpu,cpuacct/job/cpu.cfs_quota_us": "200", "cpu,cpuacct/job/cpu.cfs_period_us": "100"},
        2,
    ),
    "none": ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64),
}


@pytest.mark.parametrize(("groups", "files", "cores"), QUOTAS.values(), ids=QUOTAS)
def test_the_usable_cores_are_within_a_cpu_quota(groups, files, cores, tmp_path, monkeypatch):
    for name, text in {**files, "own": groups}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(_cores, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(_cores, "_GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert _cores.usable_cores() == cores
