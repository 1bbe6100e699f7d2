"""A tree of scopes, one for each running stage, owns cancellation, clean-up and counting."""

import collections
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.profiler import TraceAnnotation

from prefetch._devices.hosts import Hosts
from prefetch._errors import ResumeError
from prefetch._memory.memory import ORDINARY, Memory
from prefetch._runtime.meter import Meter, clock
from prefetch._runtime.threads import ThreadGroup
from prefetch._state.cursor import Cursor, Pairs, Position, epoch_of, pop_mark, start_of
from prefetch._state.default_seeds import Seed
from prefetch._state.document import VERSION
from prefetch._state.history import EpochLog, History
from prefetch._state.randomness import Shuffle

# A `for_host`'s label, the epoch, a count of items or -1 for all, and the checksum of those items.
SplitChecksum = tuple[str, int, int, int]


class Ending(NamedTuple):
    """How a stream stopped.

    Attributes:
        has_failed: Whether the caller got an error.
        is_drained: Whether the caller saw the end, and every stage had passed on all that it held.
        has_placed: Whether its items were on the devices.
    """

    has_failed: bool
    is_drained: bool
    has_placed: bool


class StreamContext:
    """What all the stages of one stream share. It keeps no stage, source or `Stream` alive.

    Attributes:
        threads: Every thread that the stream has started.
        strict: Whether a resume that is seen to differ is an error.
        is_resumed: Whether the stream started from a saved state.
        rules: The state format in which the stream first started. That format's behaviour is kept
            wherever today's would give other items.
        shifts: For inputs of a mix that are in an epoch of their own, how far ahead they are.
        seeds: The value of each loader's `Seed` when the stream started.
        histories: Each stage's `History`, by name, and any others in the saved state.
        obstacle: Why the stream cannot be resumed, or "" if it can.
        position: After the last item that the caller got.
        is_stopping: Whether the stream has been closed or dropped.
        made_on: The thread that made the stream, and `made_at` the time.
        reader: A weak reference to the stream's reader.
        leftovers: What an outer stream has read ahead from this one.
        splits: What `for_host` has seen, if a later `sync_hosts` is to compare it.
    """

    def __init__(self, strict: bool = True, rules: int = VERSION) -> None:
        self.threads = ThreadGroup()
        self.strict = strict
        self.is_resumed = False
        self.rules = rules
        self.shifts: dict[str, int] = {}
        self.seeds: dict[Seed, int] = {}
        self.histories: dict[str, History] = {}
        self.obstacle = ""
        self.position = Position(start_of(0))
        self.is_stopping = False
        self.made_on = threading.get_ident()
        self.made_at = clock()
        self.reader: Callable[[], Any] = lambda: None
        self.leftovers: Any = None
        self._enders: list[Callable[[Ending], None]] = []
        self.splits: collections.deque[SplitChecksum] | None = None

    def history(self, name: str) -> History:
        return self.histories.setdefault(name, History(name))

    def on_end(self, callback: Callable[[Ending], None]) -> None:
        """`callback` runs on any thread once the caller can get no more. It must not block."""
        self._enders.append(callback)

    def end(self, ending: Ending) -> None:
        while self._enders:
            self._enders[-1](ending)  # After Ctrl-C, it is called again.
            self._enders.pop()

    def seed(self, seed: Seed) -> int:
        """A later resume or `for_host` must not change a stream that is under way."""
        return self.seeds.get(seed, seed.value)

    def check_resumable(self) -> None:
        if self.obstacle:
            raise ValueError(f"This stream cannot be resumed: {self.obstacle}.")

    def resume_differs(self, cause_and_remedy: str) -> None:
        if self.strict:
            raise ResumeError(
                f"This resume would lose and repeat items: {cause_and_remedy}. To go on by "
                "position anyway, as for a source with random augmentation of its own, pass "
                "strict=False to iterate."
            )


class Cancelled(BaseException):
    """Unwinds the stages of a cancelled scope. It never passes through the user's code."""


class Place(NamedTuple):
    """Where in its pipeline a stage stands.

    Attributes:
        branch: Which input is taken at each stage that has several, on the way to it.
        nesting: For an inner pipeline, as of `flat_map`, the indices of the items that opened it.
        replayed: Whether a later stage reads it again on resume.
        mapped: Whether user code gets its items later, before they are placed on the devices.
        repeated: Whether a `repeat` comes after it.
        held: Whether a later stage may keep an item while the user's code makes the next.
            If so, each item from the user's code needs a snapshot.
        promised: Whether `copy=False` has promised that no snapshot is needed.
        read_ahead: How many items the later buffers hold.
        one_for_one: Whether the later stages only buffer, copy or place its items.
        before_split: Whether a later `for_host` counts its items, so that it must skip none.
        drifts: Whether a later stage may put the hosts at different positions in it.
    """

    branch: tuple[int, ...] = ()
    nesting: tuple[int, ...] = ()
    replayed: bool = False
    mapped: bool = False
    repeated: bool = False
    held: bool = False
    promised: bool = False
    read_ahead: int = 0
    one_for_one: bool = True
    before_split: bool = False
    drifts: bool = False


class StageNode(NamedTuple):
    """One stage in one stream, for all of its epochs.

    Attributes:
        label: What a saved state calls it.
        histories: The stage's histories, by name.
    """

    run: "Callable[[Scope, Cursor], Pairs[Any]]"
    inputs: tuple["StageNode", ...]
    meter: Meter
    label: str
    place: Place
    histories: dict[str, History]


class Scope:
    """One opening of a stage: an epoch of it or, after a `repeat`, all of its epochs.

    Any thread may `cancel` a scope, which only sets flags and wakes sleepers. Only the thread
    that reads the stage may `close` it, since a generator cannot be closed while it runs.

    Attributes:
        memory: Where the stage should put the batches that it makes.
        only_for: If set, an indexed stage gives only this host's items.
        leaves_out: How many of its first items an indexed stage leaves out.
        shuffles: The permutations that an indexed source applies to its positions, in order.
        on_input_stall: Set by a stage with a buffer, to take the timeouts of its inputs.
    """

    def __init__(self, context: StreamContext, node: StageNode) -> None:
        self.context = context
        self.meter = node.meter
        self.label = node.label
        self.place = node.place
        self.cancelled = False
        self.memory: Memory = ORDINARY
        self.only_for: Hosts | None = None
        self.leaves_out = 0
        self.shuffles: tuple[Shuffle, ...] = ()
        self.on_input_stall: Callable[[str], None] | None = None
        self._on_stall: Callable[[str], None] | None = None
        self._histories = node.histories
        self._inputs = node.inputs
        self._family: set[Scope] = set()  # Where its parent lists it.
        self._children: set[Scope] = set()
        self._guests: set[Scope] = set()
        self._wakers: list[Callable[[], None]] = []
        self._closers: list[Callable[[], None]] = []
        self._inputs_on_thread = False

    def open(
        self,
        cursor: Cursor,
        which: int = 0,
        *,
        memory: Memory | None = None,
        only_for: Hosts | None = None,
        leaves_out: int = 0,
        metered: bool = True,
    ) -> Pairs[Any]:
        """The pairs of an input that follow `cursor`. Each call makes a new scope."""
        self.check()
        node = self._inputs[which]
        child = self._add(node, self._children)
        child._on_stall = self.on_input_stall or self._on_stall
        child.only_for = only_for or self.only_for
        child.shuffles = self.shuffles
        child.leaves_out = leaves_out + self.leaves_out
        if memory is not None:
            child.memory = memory
        elif self.meter.execution.hands_on_memory:
            child.memory = self.memory
        pairs = node.run(child, cursor)
        if hasattr(pairs, "close"):
            child.on_close(pairs.close)
        return _metered(child, pairs) if metered else pairs

    def add_guest(self, node: StageNode) -> "Scope":
        """A scope that is cancelled with this one, but that whoever reads it must close."""
        return self._add(node, self._guests)

    def history(self, topic: str = "") -> History:
        """The stage's history. One that needs several gives the others a topic."""
        name = self.label + topic
        recalled = self.context.histories.get(name)
        return self._histories.setdefault(name, recalled or History(name))

    def log(self, cursor: Cursor, topic: str = "") -> tuple[Cursor, EpochLog]:
        """Takes the stage's mark out of `cursor`, and goes on with its history from there."""
        history = self.history(topic)
        cursor, mark = pop_mark(cursor, history)
        return cursor, EpochLog(history, epoch_of(cursor), mark, self.place.replayed)

    def shift_of(self, which: int) -> int:
        """How many epochs an input is ahead of this stage."""
        return self.context.shifts.get(self._inputs[which].label, 0)

    def read_inputs_on_thread(self, name: str, target: Callable[[], None]) -> None:
        """Runs `target` on a new thread, which from now on reads the inputs and closes them."""

        def read() -> None:
            try:
                target()
            finally:
                self._close_inputs()

        self._inputs_on_thread = True
        try:
            self.context.threads.spawn(name, read)
        except RuntimeError:  # The system has no thread to give.
            self._inputs_on_thread = False
            raise

    def stall(self, message: str) -> None:
        """Tells the reader of a timeout: through the next buffer if there is one, so that the
        stages in between survive it."""
        if self._on_stall is None:
            raise TimeoutError(message)
        self._on_stall(message)

    def check(self) -> None:
        """For a loop that could run long without reading an input."""
        if self.cancelled:
            raise Cancelled

    def on_cancel(self, wake: Callable[[], None]) -> None:
        """`wake` may run on any thread, more than once, and must not block."""
        self._wakers.append(wake)
        if self.cancelled:
            wake()

    def on_close(self, close: Callable[[], None]) -> None:
        """`close` runs once, on the thread that reads the stage. The last to be added is first."""
        self._closers.append(close)

    def cancel(self) -> None:
        self.cancelled = True
        for wake in self._wakers.copy():
            wake()
        for child in self._children.copy() | self._guests.copy():
            child.cancel()

    def close(self) -> None:
        self.cancel()
        while self._closers:
            self._closers.pop()()
        self._wakers = []
        self._on_stall = None
        self.memory = ORDINARY
        if not self._inputs_on_thread:
            self._close_inputs()
        self._family.discard(self)  # Last, so that a close which Ctrl-C cut short can be finished.

    def _add(self, node: StageNode, family: set["Scope"]) -> "Scope":
        child = Scope(self.context, node)
        child._on_stall = self._on_stall
        family.add(child)
        child._family = family
        self.check()  # `cancel` may have run before the child was listed.
        return child

    def _close_inputs(self) -> None:
        for child in self._children.copy():
            child.close()
        self._inputs = ()
        self.on_input_stall = None


def _metered(scope: Scope, pairs: Pairs[Any]) -> Pairs[Any]:
    meter = scope.meter
    is_tracing = TraceAnnotation.is_enabled
    dropped = False
    try:
        while not scope.cancelled:
            meter.since = began = clock()
            if is_tracing():
                with TraceAnnotation(f"prefetch: {meter.name}"):
                    pair = next(pairs, None)
            else:
                pair = next(pairs, None)
            meter.since = 0.0
            meter.seconds += clock() - began
            if pair is None:
                meter.has_ended = True
                return
            meter.items += 1
            yield pair
        raise Cancelled
    except GeneratorExit:
        # Free-threaded Python finalises a generator on the thread that made it, which may not be
        # the reader. So the parent scope does the closing.
        dropped = True
        raise
    finally:
        meter.since = 0.0
        if not dropped:
            scope.close()
