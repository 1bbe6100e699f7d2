import gzip
import itertools
import threading

import jax

from prefetch import Pipeline, py_prefetch
from prefetch._runtime.reader import reader_of
from tests import support
from tests.report.support import decode
from tests.support import read


def test_another_thread_sees_a_wait_that_is_still_going_on(spend, gate):
    def stuck(x):
        return gate.block(x) if x == 3 else x

    stream = iter(Pipeline(range(9)).map(stuck).map(decode).prefetch(1))
    reader = threading.Thread(target=list, args=(stream,))
    reader.start()
    gate.wait_until_reached()
    support.wait_until(lambda: reader_of(stream).delivered == 3)
    support.wait_until(lambda: support.is_waiting_for_an_item(reader))
    spend(10)
    verdict = stream.report()
    gate.open()
    reader.join()
    assert (verdict.wait_fraction, verdict.bottleneck) == (1, "map(stuck)")


def test_fill_is_how_full_the_buffer_was_when_read():
    with py_prefetch(itertools.count, 4).start() as stream:
        for _ in range(3):
            support.wait_until_full(stream)
            next(stream)
        assert [stage.fill for stage in stream.report().stages] == [None, 1.0]


def test_stages_appear_in_a_profiler_trace(tmp_path):
    pipeline = Pipeline(range(16)).map(decode, workers=1).batch(8).shard().prefetch_to_device()
    with jax.profiler.trace(tmp_path, create_perfetto_trace=True):
        read(pipeline)
    trace = gzip.decompress(next(tmp_path.rglob("perfetto_trace.json.gz")).read_bytes()).decode()
    for name in ("source(range)", "map(decode)", "batch(8)", "to_device"):
        assert f"prefetch: {name}" in trace
