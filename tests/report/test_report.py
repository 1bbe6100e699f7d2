import itertools
import types

import pytest

from prefetch import Pipeline
from tests import support
from tests.report.support import decode


def test_stages_take_names_and_those_with_one_name_are_told_apart():
    source = Pipeline([1, 0], name="files").filter(str, name="all").flat_map(range, name="lines")
    stream = iter(source.map(decode).map(decode).random_map(lambda x, _: 1 // x, name="invert"))
    names = [stage.name for stage in stream.report().stages]
    assert names == ["files", "all", "lines", "map(decode)", "map(decode) #2", "invert"]
    with pytest.raises(ZeroDivisionError, match="invert"):
        next(stream)
    for failing in (
        Pipeline(lambda: 1 / 0, name="mine"),
        Pipeline([0]).filter(lambda x: 1 / x, name="mine"),
        Pipeline([0]).flat_map(lambda x: 1 / x, name="mine"),
        Pipeline([0]).map(lambda x: 1 / x, workers=1, name="mine"),
    ):
        with pytest.raises(ZeroDivisionError, match="Raised in mine"):
            list(failing)


def test_threads_are_named_for_their_stages():
    with iter(Pipeline(itertools.count).map(decode, workers=2).prefetch()) as stream:
        next(stream)
        assert sorted(thread.name for thread in support.our_threads()) == [
            "prefetch: map(decode)",
            "prefetch: map(decode) worker 0",
            "prefetch: map(decode) worker 1",
            "prefetch: source(count)",
        ]


def test_a_notebook_shows_the_table():
    report = iter(Pipeline(range(3)).map(lambda x: x)).report()
    shown = []
    report._repr_pretty_(types.SimpleNamespace(text=shown.append), False)
    assert shown == [str(report)]
