"""`Stream`: one iteration over a pipeline."""

import threading
from typing import Any, NoReturn, Self, TypeVar

import jax

from prefetch._devices import collectives
from prefetch._interpreter import clear_our_frames
from prefetch._report.report import Report, Reporter
from prefetch._runtime.checkpointer import Checkpointer
from prefetch._runtime.epochs import Epochs
from prefetch._runtime.reader import Reader, ReaderHandle
from prefetch._runtime.scope import Place, Scope, StreamContext
from prefetch._runtime.stage import Stage, StreamLayout
from prefetch._runtime.traits import ENDLESS, unknown_length
from prefetch._stages.sync import check_thread
from prefetch._state import document
from prefetch._state.cursor import Position, epoch_of
from prefetch._state.default_seeds import inherited_rules

T_co = TypeVar("T_co", covariant=True)


class Stream(ReaderHandle[T_co]):
    """An iterator over a `Pipeline`, which owns the threads and knows its position.

    Examples:
        >>> stream = prefetch.py_prefetch(lambda: range(3))
        >>> stream.peek(), next(stream), list(stream)
        (0, 0, [1, 2])

    Get one from `py_prefetch`, `prefetch_to_device` or `iter(pipeline)`. Nothing runs before the
    first `next()`. It is a context manager, but `with` is never required: the end of the data,
    an error and dropping the last reference each stop its threads. A stream that has failed
    raises its error again on each `next()`, with a note that says so.

    Your functions see the context variables and the JAX settings that held when the stream was
    made. On your own thread, JAX's settings are restored only if they differ at the first read.
    """

    def __init__(
        self,
        last: Stage[T_co],
        epochs: Epochs | None = None,
        state: object = None,
        epoch: int | None = None,
        strict: bool = True,
    ) -> None:
        context = StreamContext(strict, inherited_rules())
        layout = StreamLayout(last, context, Place())
        self._checkpointer = Checkpointer(layout, context)
        saved = None if state is None else _load(self._checkpointer, state, layout, last)
        position = context.position
        if epochs is not None:
            position, shifts = epochs.begin(last, saved, epoch)
            context.shifts |= {node.label: shifts[x] for x, node in layout.nodes if x in shifts}
        self._checkpointer.begin(layout, epoch_of(position.cursor))
        output = last.output._replace(items_left=unknown_length)
        self._reader = Reader(Scope(context, layout.root), position, output)
        self._reporter = Reporter(self._reader.stopwatch)
        self._description = str(last)
        # What is read again with other sizes or weights cannot be counted without reading it.
        has_changed = any(history.spans_after((0, 0)) for history in context.histories.values())
        self._length = None if has_changed else last.items_left(position.cursor)

    def __iter__(self) -> Self:
        return self

    def peek(self) -> T_co:
        """Returns the next item without consuming it, or raises what `next()` would."""
        try:
            return self._reader.peek()
        except BaseException as error:  # As in `__next__`: a traceback must not hold the stream.
            clear_our_frames(error.__traceback__)
            del self
            raise

    def start(self) -> Self:
        """Begins to fill the buffers now, say during compilation. Returns the stream."""
        self._reader.start()
        return self

    def close(self) -> None:
        """Stops the threads and lets go of the source. After this, `next()` ends.

        It is safe twice, from any thread and from a signal handler, and returns within 2 seconds
        even if the source is stuck. If you still hold the source's iterator, the next stream over
        it gets what this one had read ahead. Your own `next(iterator)` does not.
        """
        self._reader.close()

    def state(self) -> dict[str, Any]:
        """The position after the last item handed out, as a small JSON-serializable dict.

        Examples:
            >>> pipeline = prefetch.Pipeline(lambda: range(4)).prefetch()
            >>> stream = iter(pipeline)
            >>> next(stream), list(pipeline.iterate(stream.state()))
            (0, [1, 2, 3])

        Once the stream has reported its end, this is the start of the next epoch. It never waits
        for a thread, and works after an error or `close()`.

        Raises:
            ValueError: If the stream cannot be resumed, as when its source is a one-shot iterator,
                or when over 1,000,000 errors were skipped since the oldest item that it holds.
        """
        return self._checkpointer.save(self._reader.position)

    @property
    def epoch(self) -> int:
        """The epoch of the last item handed out, or before the first, the one that it starts in.

        An item that spans several epochs, such as a batch after `repeat`, has the latest.
        """
        return epoch_of(self._reader.position.cursor)

    def report(self, since: Report | None = None) -> Report:
        """Says where the time has gone. Safe at any time, from any thread.

        Args:
            since: An earlier report of this stream, to cover only the time since it was made.
        """
        return self._reporter.report(since)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        """The number of items left, where that is known."""
        length = known_length(self._length)
        if self._reader.closed or self._reader.exhausted:
            return 0
        return max(0, length - self._reader.delivered)

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise TypeError(
            "A Stream owns threads, so it cannot be copied or pickled. Save stream.state(), and "
            "make a second one with pipeline.iterate(state)."
        )

    def __repr__(self) -> str:
        return f"<Stream {self._description}: {self._reader.delivered} delivered>"


def gather_state(stream: Stream[Any]) -> dict[str, Any]:
    """Gives every host one JSON-serializable state that holds the positions of all.

    Examples:
        >>> pipeline = prefetch.Pipeline(range(4)).for_host(prefetch.Hosts.current())
        >>> stream = iter(pipeline)
        >>> next(stream), list(pipeline.iterate(prefetch.gather_state(stream)))
        (0, [1, 2, 3])

    It is a collective: every host must call it after the same step, on the thread that runs the
    step. If it fails on one host, it fails on all. With one process it is `stream.state()`.
    Resuming from a state that lacks some host's position raises on every host.
    """
    if jax.process_count() == 1:
        return stream.state()
    check_thread("gather_state")
    states = collectives.gather("gather_state", stream.state)
    if all(state == states[0] for state in states):
        return states[0]
    return {"version": document.VERSION, "hosts": states}


def _load(
    checkpointer: Checkpointer, state: object, layout: StreamLayout, last: Stage[Any]
) -> Position:
    """If one host lacks its position, all raise, or the others would wait for its steps."""
    differs_by_host = any(x.output.split_by_host or x.execution.collective for x in last.walk())
    is_main = threading.current_thread() is threading.main_thread()
    if not (differs_by_host and is_main and jax.distributed.is_initialized()):
        return checkpointer.load(state, layout)
    loaded: list[Position] = []
    collectives.gather("The resume", lambda: loaded.append(checkpointer.load(state, layout)))
    return loaded[0]


def known_length(length: float | None) -> int:
    # A TypeError, which `list` and tqdm take to mean "no length".
    if length is None:
        raise TypeError("There is no len(): the length is not known.")
    if length == ENDLESS:
        raise TypeError("There is no len(): the length is endless.")
    return int(length)
