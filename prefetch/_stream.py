"""`Stream`: one run of a pipeline."""

from typing import Any

from prefetch._runtime.epochs import Position
from prefetch._runtime.reader import Reader, T_co
from prefetch._runtime.stage import ENDLESS, Stage
from prefetch._state import Recipe


class Stream(Reader[T_co]):
    """One run of a `Pipeline`: an iterator that owns the threads and knows its position.

    Examples:
        >>> stream = prefetch.py_prefetch(lambda: range(3))
        >>> stream.peek(), next(stream), list(stream)
        (0, 0, [1, 2])

    Get one from `py_prefetch`, `prefetch_to_device` or `iter(pipeline)`. Nothing runs before the
    first `next()`. It is a context manager, but `with` is never required: the end of the data,
    an error and dropping the last reference each stop its threads. A stream that has failed
    raises its error again on each `next()`.
    """

    def __init__(self, stage: Stage, position: Position, recipe: Recipe) -> None:
        super().__init__(stage, position)
        self._recipe, self._description = recipe, str(stage)
        self._length = stage.length() if len(position.cursor) == 1 else None

    def state(self) -> dict[str, Any]:
        """The position after the last item handed out, as a small dict that is safe in JSON.

        Examples:
            >>> pipeline = prefetch.Pipeline(lambda: range(4)).prefetch()
            >>> stream = iter(pipeline)
            >>> next(stream), list(pipeline.iterate(stream.state()))
            (0, [1, 2, 3])

        Once the stream has reported its end, this is the start of the next epoch. It never waits
        for a thread.

        Raises:
            ValueError: If the stream cannot be resumed, as when its source is a one-shot iterator.
        """
        return self._recipe.save(self._position.resume_at(), self._scope.notes.get("unresumable"))

    def __len__(self) -> int:
        """The number of items left, where that is known."""
        length = known_length(self._length)
        return 0 if self._closed or self._exhausted else max(0, length - self._delivered)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        status = "running" if self._process else "not started"
        if self._closed or self._exhausted or self._error is not None:
            status = "closed" if self._closed else "ended" if self._exhausted else "failed"
        return f"<Stream {self._description}: {status}, {self._delivered} delivered>"


def known_length(length: float | None) -> int:
    # A TypeError, which `list` and tqdm take to mean "no length".
    if length is None or length == ENDLESS:
        raise TypeError(f"There is no len(): the length is {'endless' if length else 'not known'}.")
    return int(length)
