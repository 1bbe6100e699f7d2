import pytest
from mypy import api

from tests import support
from tests.whole.pages import NEED_OTHER_LIBRARIES, run_page

USER_CODE = """
from collections.abc import Iterator
from typing import Any, assert_type

import prefetch

def numbers() -> Iterator[int]:
    yield 1

assert_type(next(prefetch.py_prefetch(numbers)), int)
assert_type(prefetch.py_prefetch(["a"]).start().peek(), str)
halves = prefetch.Pipeline(numbers).map(lambda x: x / 2).filter(lambda x: x.is_integer())
assert_type(halves.shuffle(2).repeat().take(1).prefetch(), prefetch.Pipeline[float])
with halves.iterate() as stream:
    assert_type(stream, prefetch.Stream[float])

def collate(examples: list[int]) -> tuple[int, ...]:
    return tuple(examples)

assert_type(next(iter(prefetch.DataLoader([1], collate_fn=collate))), tuple[int, ...])
assert_type(next(iter(prefetch.DataLoader([1]))), Any)
annotated: prefetch.DataLoader[dict[str, int]] = prefetch.DataLoader([1])
assert_type(halves.flat_map(lambda x: [str(x)]).cache(), prefetch.Pipeline[str])
assert_type(prefetch.Pipeline.per_epoch(range).interleave(range), prefetch.Pipeline[int])
halves.map(str.upper)  # type: ignore[arg-type]
"""


@pytest.mark.subprocess
@pytest.mark.parametrize("name", NEED_OTHER_LIBRARIES)
def test_a_page_runs(name):
    run_page(support.ROOT / "docs" / name)


def test_a_type_checker_follows_the_items(monkeypatch, tmp_path):
    monkeypatch.chdir(support.ROOT)
    (path := tmp_path / "user.py").write_text(USER_CODE)
    out, errors, status = api.run(["--strict", "--follow-imports=silent", str(path)])
    assert status == 0, out + errors
