import os
import signal
import textwrap

import pytest

from tests import support
from tests.processes.support import is_running, pids_in

PROGRAM = """
    import os, subprocess, sys, time, prefetch
    from tests import light

    def record(i):
        helper = subprocess.Popen(["sleep", "600"])
        open(os.path.join(sys.argv[1], str(helper.pid)), "w").close()
        light.hang(sys.argv[1], hold_gil=sys.platform == "linux")

    stream = iter(prefetch.DataLoader(light.Computed(9, record), 2, num_workers=2, processes=True))
    next(stream)
"""


@pytest.mark.subprocess
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_no_process_outlives_its_parent(tmp_path, number):
    with support.started("-c", textwrap.dedent(PROGRAM), tmp_path, process_group=0) as parent:
        pids = pids_in(tmp_path, 4)
        os.killpg(parent.pid, number)  # As a terminal does.
        _, errors = parent.communicate(timeout=support.LIMIT)
    assert errors.count("Traceback") == (number == signal.SIGINT)
    support.wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.subprocess
def test_workers_outlast_the_signals_that_their_parent_handles():
    support.script("""
        import os, signal, prefetch
        from tests import light

        numbers = signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2
        for number in numbers:
            signal.signal(number, lambda *_: None)

        def record(i):
            if i == 50 and (child := os.fork()):  # A worker's own child can still be terminated.
                assert os.waitpid(child, 0)[1] == signal.SIGTERM
            elif i == 50:
                signal.raise_signal(signal.SIGTERM)
                os._exit(0)
            return os.getpid(), os.getppid()

        loader = prefetch.DataLoader(light.Computed(99, record), None, processes=True)
        stream = iter(loader)
        for pid in next(stream):
            for number in numbers:
                os.kill(pid, number)
        assert len(list(stream)) == 98 and len(list(loader)) == 99
    """)
