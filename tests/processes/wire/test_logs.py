import logging
import os

import pytest

from tests.light import Computed
from tests.processes.support import loader, module_from

pytestmark = pytest.mark.subprocess


def test_records_reach_the_parents_handlers_once_at_its_levels(
    caplog, tmp_path, monkeypatch, capfd
):
    module = module_from(
        """
        import logging
        import numpy as np

        log = logging.getLogger(__name__)
        log.addHandler(logging.StreamHandler())

        def record(i):
            log.debug("too fine")
            log.info("record %d", i, extra={"shard": np.int64(7)})
            try:
                1 / 0
            except ZeroDivisionError:
                logging.exception("caught")
            return i
        """,
        tmp_path,
        monkeypatch,
    )
    batches = loader(Computed(1, module.record))
    list(batches)
    assert caplog.messages == ["caught"] and "ZeroDivisionError" in caplog.text
    caplog.clear()
    module.log.setLevel(logging.INFO)
    list(batches)
    assert caplog.messages == ["record 0", "caught"]
    assert caplog.records[0].shard == 7 and caplog.records[0].process != os.getpid()
    assert capfd.readouterr().err == "record 0\n"


def test_what_worker_init_fn_sets_up_lasts_through_imports_and_epochs(tmp_path):
    def set_up(_):
        logging.basicConfig(filename=tmp_path / "log", level=logging.INFO, force=True)

    def record(i):
        __import__("absl.logging")
        logging.info("record %d", i)
        return i

    batches = loader(Computed(1, record), workers=1, worker_init_fn=set_up, persistent_workers=True)
    list(batches.repeat(2))
    assert (tmp_path / "log").read_text() == "INFO:root:record 0\n" * 2
