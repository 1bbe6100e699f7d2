"""`apply`: a stateful stage of the user's own. A resume makes its latest call again."""

import contextlib
import json
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

from prefetch._errors import note_stage
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import resumable
from prefetch._stages.holding import Held, ReplayWindow
from prefetch._state.cursor import Cursor, Pairs
from prefetch._state.document import json_fault, json_text

Step = Callable[[Iterator[Any], Any], Generator[Any, None, Any]]


def apply(upstream: Stage[Any], fn: Step, state: object, given_name: str | None) -> Stage[Any]:
    name = given_name or f"apply({name_of(fn)})"
    first_state = _as_text(state, name)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Any]:
        return calls(scope, ReplayWindow(scope, cursor))

    def calls(scope: Scope, window: ReplayWindow[Any]) -> Pairs[Any]:
        given, is_anchor_spent, text = window.saved_stage_state or (0, False, first_state)
        for number, segment in enumerate(window.segments()):
            items = _Items(segment)
            if number:  # The input had ended here. Only more items are worth another call.
                items.look_ahead()
            elif is_anchor_spent:
                next(items)
            while not items.has_ended:
                scope.check()
                items.begin_call()
                call = _Call(fn, items, text, name, given_name)
                with contextlib.closing(call):
                    for count, output in enumerate(call, 1):
                        if count > given:
                            anchor, is_spent = items.anchor()
                            yield output, window.cursor(anchor, (count, is_spent, text))
                given = 0
                text = call.next_state

    return upstream.then(name, run, order=resumable("apply", replays=True))


class _Items:
    """What the user's function reads. It remembers an error, which that function may catch.

    Attributes:
        first: The first item that this call has read.
    """

    def __init__(self, segment: Iterator[Held[Any]]) -> None:
        self.first: Held[Any] | None = None
        self.has_ended = False
        self.error: BaseException | None = None
        self._segment = segment
        self._latest: Held[Any] | None = None
        self._ahead: Held[Any] | None = None

    def begin_call(self) -> None:
        self.first = None

    def look_ahead(self) -> None:
        self._ahead = next(self._segment, None)
        self.has_ended = self._ahead is None

    def anchor(self) -> tuple[Held[Any] | None, bool]:
        """Where a replay of this call starts, and whether that item was an earlier call's.

        It never starts after the last item, or it could not find the input's end where it was.
        """
        own = self.first or self._ahead
        return own or self._latest, own is None and self._latest is not None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            self._latest = self._ahead or next(self._segment)
        except StopIteration:
            self.has_ended = True
            raise
        except BaseException as error:
            self.error = error
            raise
        self._ahead = None
        self.first = self.first or self._latest
        return self._latest[2]


class _Call:
    """One call of the user's function. It always gets its state from JSON, as after a resume."""

    def __init__(self, fn: Step, items: _Items, state: str, name: str, note: str | None) -> None:
        self.next_state = state
        self._items = items
        self._name = name
        self._note = note
        self._has_yielded = False
        self._outputs = fn(items, json.loads(state))
        if not isinstance(self._outputs, Generator):
            raise TypeError(
                f"The function of {name} returned {type(self._outputs).__name__}. Make it a "
                "generator, which yields items and returns its next state."
            )

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            output = next(self._outputs)
        except StopIteration as end:
            self._finish(end.value)
            raise
        except Exception as error:
            if error is not self._items.error:
                note_stage(error, self._note)
            raise
        self._raise_what_it_caught()
        self._has_yielded = True
        return output

    def close(self) -> None:
        self._outputs.close()
        self._items.error = None  # Its frames hold the items.

    def _finish(self, state: object) -> None:
        self._raise_what_it_caught()
        if not (self._has_yielded or self._items.first or self._items.has_ended):
            raise RuntimeError(
                f"A call of {self._name} read no item and yielded none, so it would be called for "
                "ever. Read at least one of its items in each call."
            )
        self.next_state = _as_text(state, self._name)

    def _raise_what_it_caught(self) -> None:
        if self._items.error is not None:
            raise self._items.error


def _as_text(state: object, name: str) -> str:
    if fault := json_fault(state):
        raise TypeError(
            f"JSON cannot hold the state of {name}, since {fault}. Use numbers, strings, lists and "
            "dicts, as with array.tolist()."
        )
    return json_text(state)
