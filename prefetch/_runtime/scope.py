"""A tree of scopes, one for each running stage, owns cancellation, clean-up and counting."""

from collections.abc import Callable
from typing import Protocol

from jax.profiler import TraceAnnotation

from prefetch._runtime.meter import Meter, clock
from prefetch._runtime.stage import Cursor, Pairs, Stage
from prefetch._runtime.threads import Crew


class Cancelled(BaseException):
    """Unwinds the stages of a cancelled scope. It never passes through the user's code."""


class Outlet(Protocol):
    def stall(self, message: str) -> None: ...


class Scope:
    """One run of one stage.

    Any thread may `cancel` a scope, which only sets flags and wakes sleepers. Only the thread
    that reads the stage may `close` it, since a generator cannot be closed while it runs.

    Attributes:
        branch: Which input was taken at each stage that has several, on the way here.
        notes: Shared by all the scopes of a stream.
    """

    def __init__(self, stage: Stage, parent: "Scope | None" = None, which: int = 0) -> None:
        self.cancelled = False
        self.crew: Crew = parent.crew if parent else Crew(self.cancel)
        self.meter: Meter = parent.meter.inputs[which] if parent else Meter(stage)
        self.notes: dict[str, object] = parent.notes if parent else {}
        self.branch: tuple[int, ...] = parent.branch if parent else ()
        if parent and len(parent._inputs) > 1:
            self.branch += (which,)
        self._outlet: Outlet | None = parent and (parent.inlet or parent._outlet)
        self.inlet: Outlet | None = None  # The buffer that this stage's inputs are read into.
        self._inputs: tuple[Stage, ...] = stage.inputs
        self._children: list[Scope | None] = [None] * len(stage.inputs)
        self._wakers: list[Callable[[], None]] = []
        self._pairs: object = None
        self._lent = False

    def open(self, cursor: Cursor, which: int = 0) -> Pairs:
        """The pairs of an input that follow `cursor`."""
        pairs, child = self.open_unmetered(cursor, which), self._children[which]
        assert child is not None
        return _metered(child, pairs)

    def open_unmetered(self, cursor: Cursor, which: int = 0) -> Pairs:
        self.check()
        stage = self._inputs[which]
        child = self._children[which] = Scope(stage, self, which)
        self.check()  # `cancel` may have passed before the child was listed.
        pairs = child._pairs = stage.run(child, cursor)
        return pairs

    def lend_inputs(self, name: str, target: Callable[[], None]) -> None:
        """Runs `target` on a new thread, which from now on reads the inputs and closes them."""

        def read() -> None:
            try:
                target()
            finally:
                self._close_inputs()

        self._lent = True
        try:
            self.crew.spawn(name, read)
        except RuntimeError:  # The system has no thread to give.
            self._lent = False
            raise

    def stall(self, message: str) -> None:
        """Tells the reader of a timeout: through the next buffer if there is one, so that the
        stages in between survive it."""
        if self._outlet is None:
            raise TimeoutError(message)
        self._outlet.stall(message)

    def check(self) -> None:
        """For a loop that could run long without reading an input."""
        if self.cancelled:
            raise Cancelled

    def on_cancel(self, wake: Callable[[], None]) -> None:
        self._wakers.append(wake)
        if self.cancelled:
            wake()

    def cancel(self) -> None:
        self.cancelled = True
        for wake in self._wakers[:]:
            wake()
        for child in self._children:
            if child:
                child.cancel()

    def close(self) -> None:
        self.cancel()
        pairs, self._pairs = self._pairs, None
        if close := getattr(pairs, "close", None):
            close()
        self._wakers, self._outlet = [], None
        if not self._lent:
            self._close_inputs()

    def _close_inputs(self) -> None:
        for child in self._children:
            if child:
                child.close()
        self._inputs, self.inlet = (), None


def _metered(scope: Scope, pairs: Pairs) -> Pairs:
    meter, tracing, dropped = scope.meter, TraceAnnotation.is_enabled, False
    try:
        while not scope.cancelled:
            meter.since = began = clock()
            if tracing():
                with TraceAnnotation(f"prefetch: {meter.name}"):
                    pair = next(pairs, None)
            else:
                pair = next(pairs, None)
            meter.since = 0.0
            meter.seconds += clock() - began
            if pair is None:
                return
            meter.items += 1
            yield pair
        raise Cancelled
    except GeneratorExit:
        # Free-threaded Python finalises on the thread that made this, which may not be the one
        # that reads it. So the parent scope does the closing.
        dropped = True
        raise
    finally:
        meter.since = 0.0
        if not dropped:
            scope.close()
