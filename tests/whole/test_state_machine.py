"""Random chains, read, peeked at, failed, closed and resumed at random, against a serial model."""

import itertools

import hypothesis
import pytest
from hypothesis import stateful
from hypothesis import strategies as st

from prefetch import Hosts, Pipeline
from tests import support
from tests.support import Boom, Tracked

POISON = 13


def poisoned(x):
    if x == POISON:
        raise Boom
    return x


def sums(items, size):
    while group := list(itertools.islice(items, size)):
        yield sum(group)


# For a number `n`: how a pipeline gains the stage, and how a function that makes an iterator does.
STAGES = {
    "prefetch": (lambda p, n: p.prefetch(n), lambda f, n: f()),
    "map": (lambda p, n: p.map(lambda x: x + n, workers=n - 1), lambda f, n: (x + n for x in f())),
    "fail": (lambda p, n: p.map(poisoned, workers=n - 1), lambda f, n: map(poisoned, f())),
    "filter": (
        lambda p, n: p.filter(lambda x: x % 5 != n),
        lambda f, n: (x for x in f() if x % 5 != n),
    ),
    "take": (lambda p, n: p.take(3 * n), lambda f, n: itertools.islice(f(), 3 * n)),
    "repeat": (lambda p, n: p.repeat(2), lambda f, n: (x for _ in range(2) for x in f())),
    "batch": (lambda p, n: p.batch(n, collate_fn=sum), lambda f, n: sums(f(), n)),
}


class Machine(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        length=st.integers(0, 20),
        fail_at=st.none() | st.integers(0, 20),
        chain=st.lists(st.tuples(st.sampled_from(sorted(STAGES)), st.integers(1, 4)), max_size=5),
    )
    def build(self, length, fail_at, chain):
        self.source = Tracked(length, fail_at)
        self.pipeline, model = Pipeline(self.source), Tracked(length, fail_at)
        for name, n in chain:
            add, twin = STAGES[name]
            self.pipeline = add(self.pipeline, n)
            model = lambda twin=twin, model=model, n=n: twin(model, n)  # noqa: E731
        self.expected, self.ending = [], StopIteration
        try:
            self.expected.extend(model())
        except Boom:
            self.ending = Boom
        self.stream, self.position, self.closed, self.ended = iter(self.pipeline), 0, False, False
        self.resumed_at = 0

    def check(self, get):
        if self.closed or self.position == len(self.expected):
            with pytest.raises(StopIteration if self.closed else self.ending):
                get()
            return False
        assert get() == self.expected[self.position]
        return True

    @stateful.rule(count=st.integers(1, 6))
    def read(self, count):
        for _ in range(count):
            if self.check(self.stream.__next__):
                self.position += 1
            elif not self.closed and self.ending is StopIteration:
                self.ended = True

    @stateful.rule()
    def peek(self):
        self.check(self.stream.peek)

    @stateful.rule()
    def start(self):
        assert self.stream.start() is self.stream

    @stateful.rule()
    def close(self):
        self.stream.close()
        self.closed = True

    @stateful.rule()
    def drop_and_resume(self):
        self.stream = self.pipeline.iterate(support.via_json(self.stream.state()))
        support.assert_threads_end()
        self.position = 0 if self.ended else self.position
        self.resumed_at = self.position
        self.closed = self.ended = False

    @stateful.invariant()
    def the_report_has_counted_what_was_read(self):
        assert self.stream.report().stages[-1].items >= self.position - self.resumed_at

    def teardown(self):
        self.stream = None
        support.assert_threads_end()
        if hasattr(self, "source"):
            assert self.source.finished == self.source.opened


TestMachine = Machine.TestCase
TestMachine.settings = hypothesis.settings(max_examples=300, stateful_step_count=20)


ORDERS = {
    "shuffle": lambda p, n: p.shuffle(2 * n),
    "random_map": lambda p, n: p.random_map(lambda x, rng: x + int(rng.integers(9))),
    "bucket": lambda p, n: p.bucket(lambda x: x % 3, [1, 2], n, collate_fn=sum),
    "pack": lambda p, n: p.map(lambda x: {"t": [x] * (x % 3)}).pack(1 + n).map(total),
    "mix": lambda p, n: Pipeline.mix(
        [p, Pipeline(range(n)).shuffle(2, seed=len(repr(p)))], stop="all"
    ),
    "split": lambda p, n: (
        p.map(lambda x: {"t": [x] * (x % 7)}).pack(n, overflow="split").map(total)
    ),
    "chunk": lambda p, n: p.map(lambda x: {"t": [x] * (x % 7)}).chunk(1 + n).map(total),
    "skip": lambda p, n: p.map(lambda x: x + 0 // (x % 4), workers=n % 2, max_errors=10**6),
    "flat_map": lambda p, n: p.flat_map(lambda x: range(x, x + x % 3), workers=n % 2),
    "interleave": lambda p, n: p.interleave(
        lambda x: Pipeline(range(x, x + x % 4)).shuffle(2), n, block=1 + n % 2, workers=n // 3
    ),
    "zip": lambda p, n: Pipeline.zip([p, Pipeline(range(n)).repeat()], strict=False).map(sum),
    "for_host": lambda p, n: p.for_host(Hosts(n // 2, n)),
    **{name: add for name, (add, _) in STAGES.items() if name != "fail"},
}


def total(row):
    return int(row["t"].sum())


@hypothesis.settings(max_examples=200)
@hypothesis.given(
    st.integers(0, 25),
    st.lists(st.tuples(st.sampled_from(sorted(ORDERS)), st.integers(1, 4)), max_size=5),
)
def test_any_chain_can_be_resumed_after_every_item(length, chain):
    def build():
        pipeline = Pipeline(Tracked(length))
        for name, n in chain:
            pipeline = ORDERS[name](pipeline, n)
        return pipeline

    unbroken = iter(build())
    state = unbroken.state()
    for item in itertools.islice(unbroken, 40):
        with build().iterate(support.via_json(state)) as resumed:
            assert next(resumed) == item
            state = resumed.state()
        assert state == unbroken.state()
    with unbroken, build().iterate(state) as resumed:
        rest = list(resumed)
        assert rest == list(unbroken)
        assert resumed.state() == unbroken.state()
