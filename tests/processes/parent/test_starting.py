import gc
import logging
import os
import signal
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import pytest

from prefetch._processes.parent import worker_set
from tests import light, support
from tests.light import Computed
from tests.processes.support import flat, is_running, linux, loader, module_from, pids_in
from tests.support import read

pytestmark = [pytest.mark.subprocess, linux]


def test_one_import_serves_the_loader_and_one_unpickling_each_epoch(tmp_path, monkeypatch):
    module = module_from(
        """
        import os, pathlib

        def note(event):
            with pathlib.Path(__file__).with_name("events").open("a") as file:
                print(event, file=file)

        note("import")
        reads = []

        class Data(list):
            def __setstate__(self, state):
                note("unpickle")

            def __getitem__(self, i):
                reads.append(i)
                return os.getpid(), os.getppid(), len(reads)
        """,
        tmp_path,
        monkeypatch,
    )
    dataset = module.Data(range(3))
    dataset.name = "has a state"
    batches = loader(dataset, 3, workers=3)
    for _ in range(2):
        ((pids, parents, reads),) = read(batches)
        assert min(reads) == 1
        support.assert_threads_end()
        support.wait_until(lambda: not any(map(is_running, pids)))  # noqa: B023
    assert (tmp_path / "events").read_text().split() == ["import"] * 2 + ["unpickle"] * 2
    assert os.getpid() not in parents


def test_the_template_ends_with_the_loader_and_is_replaced_if_it_dies():
    batches = loader(Computed(1, light.origin), workers=1)
    (first,) = flat(batches)
    support.assert_threads_end()
    os.kill(first, signal.SIGKILL)
    support.wait_until(lambda: not is_running(first))
    (second,) = flat(batches)
    support.assert_threads_end()
    assert is_running(second)
    with support.no_gc():
        del batches
        assert not is_running(second)


HAZARDS = {
    "thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "open file": "held = open(__file__)",
    "RNG": "random.held = __import__('numpy').random.default_rng()",
    "JAX backend": "__import__('jax').numpy.zeros(1)",
}


@pytest.mark.parametrize("when", ["import", "unpickling"])
@pytest.mark.parametrize("hazard", HAZARDS.values(), ids=HAZARDS)
def test_what_a_fork_would_lose_or_share_is_made_in_each_worker(
    hazard, when, tmp_path, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "absl")
    monkeypatch.setenv("TEST_PID", str(os.getpid()))
    module = module_from(
        f"""
        import os, random, threading
        from tests import light

        def make():
            global held, made_in
            {hazard}
            made_in = os.getpid()

        if {when == "import"} and os.getpid() != int(os.environ["TEST_PID"]):
            make()

        class Data(light.Computed):
            def __setstate__(self, state):
                vars(self).update(state)
                if {when == "unpickling"}:
                    make()

            def __getitem__(self, i):
                return os.getpid(), made_in
        """,
        tmp_path,
        monkeypatch,
    )
    pids, made_in = zip(*read(loader(module.Data(2, None), None)))
    assert pids == made_in and len(set(pids)) == 2
    assert ("Each worker process imports" in caplog.text) == (when == "import")
    assert ("Each worker process unpickles" in caplog.text) == (when == "unpickling")


def test_an_unseeded_generator_in_an_installed_package_does_not_repeat(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path))
    installed = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": tmp_path}))
    installed.mkdir(parents=True)
    helper = module_from("import numpy; rng = numpy.random.default_rng()", installed, monkeypatch)
    source = f"import {helper.__name__} as helper\ndef draw(_): return helper.rng.random()"
    module = module_from(source, installed, monkeypatch)
    assert len(set(flat(loader(Computed(8, module.draw)).repeat(2)))) == 16


def test_the_template_imports_while_the_dataset_is_pickled(tmp_path, monkeypatch):
    class Slow:
        def __reduce__(self):
            support.wait_until((tmp_path / "imported").exists)
            return int, ()

    source = """
        import pathlib
        from tests import light

        pathlib.Path(__file__).with_name("imported").touch()

        class Data(light.Computed):
            pass
    """
    dataset = module_from(source, tmp_path, monkeypatch).Data(2, abs)
    dataset.records = Slow()
    (tmp_path / "imported").unlink()
    assert flat(loader(dataset)) == [0, 1]


def test_where_nothing_is_forked_each_worker_is_an_interpreter_that_lasts(monkeypatch):
    monkeypatch.setattr(worker_set, "CAN_FORK", False)
    batches = loader(Computed(1, lambda _: (os.getpid(), os.getppid())), None, 1)
    first, second = read(batches.repeat(2))
    assert first == second and first[1] == os.getpid()


@pytest.mark.parametrize("sets_up", [False, True])
def test_a_library_that_is_imported_late_is_there_next_epoch_unless_it_is_set_up_first(sets_up):
    def look(_):
        if sets_up:
            os.environ["COLORS"] = "many"
        was_there = "colorsys" in sys.modules
        __import__("colorsys")
        return was_there

    batches = loader(Computed(1, look), workers=1)
    assert [flat(batches) for _ in range(2)] == [[False], [not sets_up]]


@pytest.mark.parametrize(("forks", "workers"), [(True, 1), (True, 2), (False, 1)])
def test_a_copy_is_freed_and_its_files_written_as_its_epoch_ends(
    forks, workers, tmp_path, monkeypatch
):
    class Reader(Computed):
        def __getitem__(self, i):
            gc.disable()
            self.file = open(tmp_path / "log", "a")  # noqa: SIM115
            self.file.write("read ")
            self.itself = self
            light.READERS.add(self)
            return len(light.READERS)

    monkeypatch.setattr(worker_set, "CAN_FORK", forks)
    batches = loader(Reader(1, None), workers=workers)
    assert flat(batches.repeat(3)) == [1, 1, 1]
    support.wait_until(lambda: (tmp_path / "log").read_text() == "read " * 3)


@pytest.mark.parametrize("forks", [True, False])
def test_views_that_a_module_has_cached_never_change(forks, tmp_path, monkeypatch):
    module = module_from(
        """
        cache = {}

        class Data:
            def __len__(self):
                return len(self.x)

            def __getitem__(self, i):
                return cache.setdefault(i, self.x[i])
        """,
        tmp_path,
        monkeypatch,
    )
    monkeypatch.setattr(worker_set, "CAN_FORK", forks)
    dataset = module.Data()
    dataset.history = []
    dataset.x = np.arange(4000).reshape(8, 500)
    batches = loader(dataset, 8, workers=1)
    for _ in range(2):
        assert np.array_equal(*batches, dataset.x)
        dataset.history += range(1000)


@pytest.mark.parametrize("moment", ["import", "unpickling", "init"])
def test_a_process_that_is_killed_as_it_starts_is_replaced(moment, tmp_path, monkeypatch):
    module = module_from(
        """
        import os
        from tests import light

        def reach(moment):
            try:
                os.unlink(os.path.join(os.path.dirname(__file__), moment))
            except FileNotFoundError:
                return
            light.get_killed()

        reach("import")

        class Data(light.Computed):
            def __setstate__(self, state):
                vars(self).update(state)
                reach("unpickling")
        """,
        tmp_path,
        monkeypatch,
    )
    options = {"worker_init_fn": lambda _: module.reach("init")}
    (tmp_path / moment).touch()
    assert flat(loader(module.Data(4, abs), max_errors=1, **options)) == [0, 1, 2, 3]
    assert not (tmp_path / moment).exists()
    (tmp_path / moment).touch()
    with pytest.raises(RuntimeError, match="SIGKILL as it started"):
        list(loader(module.Data(4, abs), **options))


def test_a_timeout_shows_a_stuck_unpickling_and_close_kills_it(tmp_path):
    class Stuck(Computed):
        def __reduce__(self):
            return light.hang, (tmp_path,)

    stream = iter(loader(Stuck(2, abs), timeout=0.05)).start()
    (pid,) = pids_in(tmp_path, 1)
    with pytest.raises(TimeoutError, match=rf"process {pid} is at"):
        next(stream)
    stream.close()
    support.wait_until(lambda: not is_running(pid))


def test_close_kills_a_template_that_is_stuck_in_an_import(tmp_path, monkeypatch):
    source = """
        import os
        from tests import light

        if "STUCK" in os.environ:
            light.hang(os.environ["STUCK"])

        def record(i):
            return i
    """
    batches = loader(Computed(2, module_from(source, tmp_path, monkeypatch).record))
    (folder := tmp_path / "pids").mkdir()
    monkeypatch.setenv("STUCK", str(folder))
    with iter(batches).start():
        (pid,) = pids_in(folder, 1)
    support.wait_until(lambda: not is_running(pid))
    monkeypatch.delenv("STUCK")
    assert flat(batches) == [0, 1]


def test_workers_outlive_their_template_and_a_new_one_replaces_them():
    def record(i):
        if i == 3:
            os.kill(template := os.getppid(), signal.SIGKILL)
            while os.getppid() == template:
                time.sleep(0.001)
        return light.get_killed() if i == 6 else i

    batches = loader(Computed(9, record), workers=1, max_errors=1)
    assert flat(batches) == [0, 1, 2, 3, 4, 5, 7, 8]


def test_a_worker_takes_few_descriptors_and_a_lack_of_them_names_the_remedy():
    result = support.script("""
        import os, resource, prefetch
        from tests import light

        def read(workers):
            dataset = light.Computed(20 * workers, light.image)
            loader = prefetch.DataLoader(dataset, 2, num_workers=workers, processes=True)
            return sum(1 for _ in loader)

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most))
        assert read(128) == 1280
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, most))
        try:
            read(32)
        except OSError as error:
            print(error.__notes__)
    """)
    assert "ulimit -n" in result.stdout


def test_a_file_that_unpickling_has_opened_is_written_as_its_epoch_ends(tmp_path):
    class Logged(Computed):
        def __setstate__(self, state):
            vars(self).update(state, itself=self, file=open(tmp_path / "log", "a"))  # noqa: SIM115

        def __getitem__(self, i):
            return self.file.write("x")

    list(loader(Logged(8, None)))
    support.wait_until(lambda: (tmp_path / "log").read_text() == "x" * 8)
