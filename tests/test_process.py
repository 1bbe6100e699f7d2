"""Exit, signals and fork, each in a process of its own."""

import signal

import pytest

from tests import support

PRELUDE = """
import itertools, sys, threading, time
import jax, numpy as np, prefetch

def stalled():
    yield np.zeros(jax.device_count())
    threading.Event().wait()

def large():
    return itertools.repeat(prefetch.shard(np.ones(8 << 20, np.float32)))
"""

ALIVE = {
    "blocked": "s = prefetch.py_prefetch(itertools.count); next(s)",
    "stalled": "s = prefetch.prefetch_to_device(prefetch.py_prefetch(stalled)); next(s)",
    "transferring": """
streams = [prefetch.prefetch_to_device(large, 4) for _ in range(3)]
for s in streams * 3: next(s)
""",
    "dropped in a transfer": "next(prefetch.prefetch_to_device(large, 8))",
    "workers inside JAX": """
work = lambda i, _: np.asarray(jax.numpy.ones((300, 300)) @ jax.numpy.ones((300, 300)))
s = iter(prefetch.DataLoader(range(10**6), 50, num_workers=3, transform=work)); next(s)
""",
}


@pytest.mark.parametrize("code", ALIVE.values(), ids=ALIVE)
@pytest.mark.parametrize(("ending", "status"), [("sys.exit(7)", 7), ("1 / 0", 1)])
def test_a_process_exits_cleanly_with_streams_alive(code, ending, status):
    result = support.python("-c", f"{PRELUDE}\n{code}\n{ending}", check=False)
    assert result.returncode == status, result.stderr
    if status == 7:
        assert result.stderr == ""
    else:
        assert result.stderr.startswith("Traceback") and result.stderr.count("Traceback") == 1
        assert result.stderr.endswith("ZeroDivisionError: division by zero\n")


def test_ctrl_c_ends_a_process_that_is_waiting():
    code = f"{PRELUDE}\ns = prefetch.py_prefetch(stalled)\nfor _ in s: print(flush=True)"
    with support.started("-c", code) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        _, errors = child.communicate(timeout=support.LIMIT)
    assert child.returncode == -signal.SIGINT
    assert errors.endswith("KeyboardInterrupt\n") and errors.count("Traceback") == 1


def test_a_forked_child_is_refused_a_running_stream_and_the_parent_reads_on():
    result = support.script("""
        import os, sys, prefetch

        running = prefetch.py_prefetch(lambda: range(50))
        threadless, fresh = iter(prefetch.Pipeline(range(5))), prefetch.py_prefetch(range(3))
        next(running), next(threadless)
        if (child := os.fork()) == 0:
            for use in (running.__next__, running.peek, threadless.__next__):
                try:
                    use()
                except RuntimeError as error:
                    print("fork" in str(error))
            running.close()
            print(list(fresh))
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        print(list(running) == list(range(1, 50)))
    """)
    assert result.stdout.splitlines() == ["True"] * 3 + ["[0, 1, 2]", "3", "True"]


def test_plain_items_start_no_backend_and_import_no_other_library():
    result = support.script("""
        import os
        os.environ["JAX_PLATFORMS"] = "no_such_platform"  # Any use of a backend now fails.
        import sys, jax, numpy as np, prefetch

        print(list(prefetch.py_prefetch(lambda: range(3))))
        print(len(list(prefetch.DataLoader([{"x": np.ones(2)}] * 4, 2, True, num_workers=2))))
        prefetch.Pipeline([]).pad_and_mask(8).shard().prefetch_to_device()
        print({"torch", "tensorflow", "flax", "jaxline", "grain", "datasets"} & set(sys.modules))
        try:
            jax.devices()
        except RuntimeError:
            print("refused")
    """)
    assert result.stdout.splitlines() == ["[0, 1, 2]", "2", "set()", "refused"]


def test_a_stream_that_exit_has_stopped_does_not_look_ended():
    result = support.script("""
        import atexit, itertools, threading

        @atexit.register  # Before the import, so that it runs after the package's own hook.
        def read_late():
            reader.join()
            try:
                list(stream)
            except RuntimeError as error:
                print(error)

        import prefetch

        stream = prefetch.py_prefetch(range(99)).start()
        other = prefetch.py_prefetch(itertools.count)
        reader = threading.Thread(target=lambda: print(max(other)), daemon=True)
        other.start(), reader.start()
    """)
    assert result.stdout.startswith("The interpreter is exiting") and result.stderr == ""
