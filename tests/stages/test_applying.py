"""`apply`: the calls that it makes, its state, and its errors."""

import itertools

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import Pipeline
from tests.stages.support import run_for
from tests.support import Boom, Tracked


def running_total(items, total):
    for item in itertools.islice(items, 100):
        total += item
        yield total
    return total


def test_a_resume_makes_only_the_current_call_again():
    starts = []

    def watched(items, total):
        starts.append(total)
        return (yield from running_total(items, total))

    def build():
        return Pipeline(range(1000)).apply(watched, 0)

    head, state = run_for(build(), 750)
    starts.clear()
    assert head + list(build().iterate(state)) == list(itertools.accumulate(range(1000)))
    assert starts[0] == sum(range(700)) and len(starts) == 4


@hypothesis.given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.integers(0, 2)), min_size=1),
    st.integers(0, 9),
    st.integers(1, 4),
)
def test_any_pattern_of_reads_and_yields_resumes_anywhere(pattern, length, buffer):
    pattern = [*pattern, (0, 1, 0)]

    def step(items, state):
        before, reads, after = pattern[state["calls"] % len(pattern)]
        for _ in range(before or not reads):
            yield "before", state["calls"], state["sum"]
        state["sum"] += sum(itertools.islice(items, reads))
        for _ in range(after):
            yield "after", state["calls"], state["sum"]
        state["calls"] += 1
        return state

    def build():
        return Pipeline(range(length)).apply(step, {"calls": 0, "sum": 0}).shuffle(buffer)

    whole = list(build())
    for position in range(0, len(whole) + 1, 1 + len(whole) // 12):
        head, state = run_for(build(), position)
        assert head + list(build().iterate(state)) == whole


def test_the_last_call_yields_what_is_left_and_a_longer_run_goes_on_after_it():
    def pairs(items, held):
        item = next(items, None)
        if item is not None and not held:
            return [item]
        if held:
            yield [*held, item]
        return []

    def build(n):
        return Pipeline(range(9)).take(n).apply(pairs, [])

    head, state = run_for(build(3), 2)
    assert head == [[0, 1], [2, None]]
    assert list(build(5).iterate(state)) == [[3, 4]]


def test_each_pass_starts_from_the_given_state():
    assert list(Pipeline([1, 2]).apply(running_total, np.int64(10)).repeat(2)) == [11, 13] * 2


def test_an_error_of_the_input_arrives_even_if_the_function_catches_it():
    def forgiving(items, _):
        try:
            yield from items
        except Boom:
            yield "caught"

    got = []
    with pytest.raises(Boom):
        got.extend(Pipeline(Tracked(5, fail_at=2)).apply(forgiving))
    assert got == [0, 1]


def test_a_function_that_cannot_work_is_refused_by_name():
    def idle(items, state):
        yield from ()

    def keeps_an_array(items, state):
        yield next(items)
        return {"seen": np.ones(2)}

    def fails(items, state):
        yield 1 / 0

    numbers = Pipeline(range(3))
    with pytest.raises(RuntimeError, match=r"apply\(idle\) read no item and yielded none"):
        list(numbers.apply(idle))
    with pytest.raises(TypeError, match=r"state\['seen'\] is of type ndarray.*tolist"):
        list(numbers.apply(keeps_an_array))
    with pytest.raises(TypeError, match="state is of type set"):
        numbers.apply(idle, set())
    with pytest.raises(TypeError, match="returned list. Make it a generator"):
        list(numbers.apply(lambda items, _: list(items)))
    with pytest.raises(ZeroDivisionError, match="Raised in mine"):
        list(numbers.apply(fails, name="mine"))
