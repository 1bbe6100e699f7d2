import threading

from prefetch import Pipeline
from tests import support
from tests.stages.support import Files


def test_a_slow_input_does_not_stop_the_others_from_being_read(gate):
    files = Files(10**9)
    paths = Pipeline(range(9))
    stream = iter(paths.interleave(lambda i: files(i) if i else [gate.block()], 4, workers=2))
    reader = threading.Thread(target=stream.peek)
    reader.start()
    support.wait_until(lambda: files.reads == 5 * 128)  # Three of the cycle, and two ahead.
    gate.open()
    reader.join()
    stream.close()
