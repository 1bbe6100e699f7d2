import pytest
from mypy import api

from tests import support
from tests.test_docs import NEED_OTHER_LIBRARIES, run_page

USER_CODE = """
from collections.abc import Iterator
from typing import assert_type

import prefetch

def numbers() -> Iterator[int]:
    yield 1

assert_type(next(prefetch.py_prefetch(numbers)), int)
assert_type(prefetch.py_prefetch(["a"]).start().peek(), str)
halves = prefetch.Pipeline(numbers).map(lambda x: x / 2).filter(lambda x: x.is_integer())
assert_type(halves.shuffle(2).repeat().take(1).prefetch(), prefetch.Pipeline[float])
with halves.iterate() as stream:
    assert_type(stream, prefetch.Stream[float])
halves.map(str.upper)  # type: ignore[arg-type]
"""


@pytest.mark.parametrize("name", NEED_OTHER_LIBRARIES)
def test_a_page_runs(name):
    run_page(support.ROOT / "docs" / name)


def test_a_type_checker_follows_the_items(monkeypatch, tmp_path):
    monkeypatch.chdir(support.ROOT)
    (path := tmp_path / "user.py").write_text(USER_CODE)
    out, errors, status = api.run(["--strict", "--follow-imports=silent", str(path)])
    assert status == 0, out + errors
