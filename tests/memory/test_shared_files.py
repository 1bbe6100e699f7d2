import os

import numpy as np

from prefetch._memory import shared_files
from tests.processes.support import shipped


def test_a_system_without_memfd_uses_a_file_with_no_name(monkeypatch, tmp_path):
    monkeypatch.setattr(shared_files._libc(), "memfd_create", None, raising=False)
    monkeypatch.setattr(shared_files.tempfile, "tempdir", str(tmp_path))
    assert shipped(np.arange(1000))[0].sum() == 499_500 and os.listdir(tmp_path) == []
