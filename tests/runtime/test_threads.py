import itertools
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from prefetch import DataLoader, Pipeline, prefetch_to_device, py_prefetch
from tests import support
from tests.runtime.support import fail
from tests.support import DEVICES, Tracked, read

SETTINGS = {
    "device": pytest.param(
        lambda: jax.default_device(jax.devices()[3]),
        lambda: jnp.ones(1).device.id,
        marks=pytest.mark.eight_devices,
    ),
    "x64": (lambda: jax.enable_x64(True), lambda: str(jnp.ones(1).dtype)),
    "mesh": (lambda: jax.set_mesh(support.mesh()), lambda: jax.sharding.get_mesh().size),
    "prng": (lambda: jax.default_prng_impl("rbg"), lambda: str(jax.random.key(0).dtype)),
    "partitionable": (
        lambda: jax.threefry_partitionable(False),
        lambda: int(jax.random.bits(jax.random.key(0), (4,))[1]),
    ),
    "promotion": (
        lambda: jax.numpy_dtype_promotion("strict"),
        lambda: str(jax.config.jax_numpy_dtype_promotion),
    ),
}
PLACES = {
    "factory": lambda probe: py_prefetch(lambda: [probe()]),
    "nested": lambda probe: py_prefetch(py_prefetch(lambda: [probe()])),
    "worker": lambda probe: iter(Pipeline([0]).map(lambda _: probe(), workers=2)),
    "caller": lambda probe: iter(Pipeline([0]).map(lambda _: probe())),
    "loader": lambda probe: iter(
        DataLoader([0], num_workers=1, processes=False, collate_fn=lambda _: probe())
    ),
}


@pytest.mark.parametrize(("setting", "probe"), SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("build", PLACES.values(), ids=PLACES)
def test_jax_settings_are_those_of_the_streams_making(setting, probe, build):
    usual, made_outside = probe(), build(probe)
    with setting():
        special, made_inside = probe(), build(probe)
        assert list(made_outside) == [usual]
    assert list(made_inside) == [special] != [usual]
    assert probe() == usual


def test_the_transfer_guard_stays_with_the_step():
    with jax.transfer_guard("disallow_explicit"):
        (batch,) = prefetch_to_device([np.ones(DEVICES)])
    assert read([batch]) == [[1] * DEVICES]


def test_a_stream_can_be_read_while_tracing():
    stream = py_prefetch([np.ones(3)])
    assert jax.eval_shape(lambda: jnp.sum(next(stream))).shape == ()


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


@pytest.mark.subprocess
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


@pytest.mark.subprocess
def test_ctrl_c_ends_a_process_that_is_waiting():
    code = f"{PRELUDE}\ns = prefetch.py_prefetch(stalled)\nfor _ in s: print(flush=True)"
    with support.started("-c", code) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        _, errors = child.communicate(timeout=support.LIMIT)
    assert child.returncode == -signal.SIGINT
    assert errors.endswith("KeyboardInterrupt\n") and errors.count("Traceback") == 1


@pytest.mark.subprocess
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


@pytest.mark.subprocess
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


@pytest.mark.subprocess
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


@pytest.mark.parametrize("allowed", range(4))
def test_a_thread_that_cannot_start_is_an_error_that_leaves_nothing(allowed, monkeypatch):
    start, count = threading.Thread.start, itertools.count()

    def scarce(thread):
        return start(thread) if next(count) < allowed else fail(RuntimeError("can't start"))

    monkeypatch.setattr(threading.Thread, "start", scarce)
    source = Tracked(99)
    stream = iter(Pipeline(source).map(abs, workers=2).prefetch())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="can't start"):
            read(stream)
    support.assert_threads_end()
    assert source.finished == source.opened
