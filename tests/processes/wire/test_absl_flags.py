import pytest

from tests import support

LIBRARY = """
from absl import flags, logging

SCALE = flags.DEFINE_integer("scale", 1, "")

def record(i):
    logging.vlog(1, "fine %d", i)
    logging.vlog(2, "too fine")
    return SCALE.value * flags.FLAGS.offset
"""
PROGRAM = """
import threading
from absl import app, flags
import library, prefetch

FLAGS = flags.FLAGS
OFFSET = flags.DEFINE_integer("offset", 0, "")
flags.DEFINE_string("odd", "", "")

def read(fn):
    return list(prefetch.Pipeline([0]).map(fn, workers=2, processes=True))

def main(_):
    FLAGS["odd"].value = threading.Lock()
    print(read(lambda i: (library.record(i), FLAGS.scale, OFFSET.value)))
    try:
        read(lambda _: FLAGS.odd)
    except TypeError as error:
        print(error)

app.run(main)
"""


@pytest.mark.subprocess
def test_a_worker_has_the_parents_flags_and_logs_through_its_absl(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    (tmp_path / "train.py").write_text(PROGRAM)
    result = support.python(tmp_path / "train.py", "--scale=3", "--offset=5", "--verbosity=1")
    assert "[(15, 3, 5)]" in result.stdout and "--odd cannot be sent" in result.stdout
    assert result.stderr.count("library.py:7] fine 0") == 1 and "too fine" not in result.stderr
