import itertools
import tracemalloc

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from prefetch import DataLoader, Pipeline
from tests.stages.support import HOLDERS, arrivals, run_for, whole
from tests.support import Tracked, read


def mixed(weights):
    inputs = [Pipeline(range(1000 * i, 1000 * i + 40)) for i in range(3)]
    return Pipeline.mix(inputs, weights, stop="all")


EVERY_INPUT = dict.fromkeys([1000 * i + x for i in range(3) for x in range(40)], 1)
WEIGHTS = st.lists(st.sampled_from([0, 1, 5]), min_size=3, max_size=3).filter(any)


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    st.sampled_from(["none", *HOLDERS]), st.lists(st.tuples(WEIGHTS, st.integers(0, 3)), max_size=4)
)
def test_weights_may_change_at_every_resume(holder, changes):
    hold = HOLDERS.get(holder, lambda p: p.map(whole))
    got, state = [], None
    for weights, steps in changes:
        items, state = run_for(hold(mixed(weights)), steps, state)
        got += items
    got += read(hold(mixed([1, 1, 1])).iterate(state))
    assert arrivals(got) == EVERY_INPUT


def test_new_weights_take_effect_and_are_logged(caplog):
    caplog.set_level("INFO", "absl")
    head, state = run_for(mixed([1, 1, 0]), 10)
    assert not caplog.text
    rest = list(mixed([0, 1, 1]).iterate(state))
    assert "mix changes its weights from [0.5, 0.5, 0] to [0, 0.5, 0.5]" in caplog.text
    assert min(rest) >= 1000
    assert [x for x in head + rest if 1000 <= x < 2000] == list(range(1000, 1040))


def test_the_cursors_of_a_wide_mix_share_their_parts_and_resume():
    def build(width):
        return Pipeline.mix({f"n{i}": Pipeline(range(99 * i, 99 * i + 50)) for i in range(width)})

    def bytes_held(width):
        with iter(build(width).shuffle(1500)) as stream:
            tracemalloc.start()
            try:
                next(stream)
                return tracemalloc.get_traced_memory()[0]
            finally:
                tracemalloc.stop()

    assert bytes_held(1000) < 1500 * 8 * 1000 / 2
    whole = list(build(40).shuffle(30))
    for position in (1, 45, 300):
        head, state = run_for(build(40).shuffle(30), position)
        assert head + list(build(40).shuffle(30).iterate(state)) == whole


def test_a_schedule_sets_the_weights_of_each_draw():
    def annealed(n):
        return [n < 10, 10 <= n < 15, n >= 15]

    assert [x // 1000 for x in mixed(annealed).take(20)] == [0] * 10 + [1] * 5 + [2] * 5
    with pytest.raises(ValueError, match="2 weights for 3"):
        list(mixed(lambda n: [1, 1]))


def test_a_schedule_may_change_only_where_no_replay_needs_it():
    def first(n):
        return [1 + n, 20, 5]

    head, state = run_for(mixed(first).shuffle(20), 5)
    for other in ([0, 0, 1], lambda n: [0, 1, n]):
        with pytest.raises(ValueError, match="24 items in.*Keep the old schedule"):
            next(mixed(other).shuffle(20).iterate(state))
    rest = list(mixed(lambda n: first(n) if n < 24 else [1, 1, 1]).shuffle(20).iterate(state))
    assert sorted(head + rest) == sorted(EVERY_INPUT)


def letters(**options):
    inputs = [Pipeline(letter).repeat().prefetch() for letter in "abc"]
    return "".join(Pipeline.mix(inputs, **options).take(4000))


def test_mix_follows_the_weights_and_the_seed():
    drawn = letters(weights=[3, 0, 1])
    assert "b" not in drawn and abs(drawn.count("a") - 3000) < 100
    assert drawn == letters(weights=np.array([0.75, 0, 0.25])) != letters(weights=[3, 0, 1], seed=1)
    assert abs(letters().count("b") - 4000 / 3) < 100


def test_mix_stops_with_the_first_input_or_with_all():
    unread = Tracked(5)
    inputs = [Pipeline(range(3)), Pipeline(range(100, 200)), Pipeline([]), Pipeline(unread)]
    everything = Pipeline.mix(inputs, [1, 1, 1, 0], stop="all")
    out = list(everything)
    assert [x for x in out if x < 100] == [0, 1, 2] and sorted(out)[3:] == list(range(100, 200))
    assert len(everything) == 103 and unread.opened == 0
    assert list(everything) != out
    first = list(Pipeline.mix(inputs[:2]))
    assert {0, 1, 2} <= set(first) and len(first) < 30
    assert list(Pipeline.mix([Pipeline([])])) == []
    endless = Pipeline.mix([Pipeline([]), Pipeline(itertools.count)], stop="all")
    assert list(endless.take(3)) == [0, 1, 2]


@pytest.mark.parametrize("weights", [{0: 1.0, 1: 0.0}, {1, 2}])
def test_a_mix_refuses_weights_that_are_in_no_order(weights):
    with pytest.raises(TypeError, match="list in the order of the pipelines"):
        Pipeline.mix([Pipeline("a"), Pipeline("b")], weights)


def named(names, weights=None, hold=lambda mixed: mixed):
    def one(name):
        items = [f"{name}{i}" for i in range(20)]
        loader = DataLoader(items, None, shuffle=True, seed=ord(name))
        return loader.random_map(lambda item, rng: (item, int(rng.integers(99))))

    return hold(Pipeline.mix({name: one(name) for name in names}, weights, stop="all"))


holds = pytest.mark.parametrize("hold", [lambda p: p, lambda p: p.shuffle(4).shuffle(2)])


@holds
def test_named_inputs_may_be_reordered_and_added_on_resume(hold):
    head, state = run_for(named("ac", hold=hold), 12)
    assert head + list(named("ca", hold=hold).iterate(state)) == list(named("ac", hold=hold))
    for names in ("cba", "abcd", "dcab"):
        more, state = run_for(named(names, hold=hold), 2, state)
        head += more
    rest = named("abcd", lambda _: dict.fromkeys("abcd", 1), hold).iterate(state)
    assert sorted(head + list(rest)) == sorted(named("abcd"))


@holds
def test_a_named_input_may_be_removed_once_no_stage_holds_its_items(hold, caplog):
    caplog.set_level("INFO", "absl")
    head, state = run_for(named("abc", hold=hold), 6)
    more, later = run_for(named("abc", {"a": 0, "b": 1, "c": 1}, hold), 28, state)
    got = head + more + list(named("bc", hold=hold).iterate(later))
    assert sorted(x for x in got if x[0][0] != "a") == sorted(named("bc"))
    assert "to [b: 0.5, c: 0.5]" in caplog.text


def test_removing_an_input_whose_items_are_held_names_the_remedy():
    _, state = run_for(named("ab", hold=lambda p: p.shuffle(30)), 2)
    with pytest.raises(ValueError, match="lost its input 'a'.*weight of 0"):
        list(named("b", hold=lambda p: p.shuffle(30)).iterate(state))


def test_a_named_input_that_has_changed_is_refused_by_name():
    _, state = run_for(Pipeline.mix({"web": Pipeline("abc"), "mark": Pipeline("de")}), 1)
    with pytest.raises(ValueError, match=r'"web"\] source\(length=3\).*length=4'):
        Pipeline.mix({"web": Pipeline("abcd")}).iterate(state)
    for weights in ([1, 1], {"a": 1}):
        with pytest.raises(ValueError, match=r"dict with the keys \['a', 'b'\]"):
            named("ab", weights)
    with pytest.raises(TypeError, match="must be strings"):
        Pipeline.mix({1: Pipeline("a")})


def test_weights_whose_sum_is_too_large_for_a_float():
    inputs = [Pipeline("a").repeat(), Pipeline("b").repeat()]
    with pytest.raises(ValueError, match="must be finite"):
        Pipeline.mix(inputs, [1e308, 1e308])
