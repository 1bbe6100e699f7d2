"""`apply`: a stateful stage of the user's own. A resume makes its latest call again."""

import contextlib
import itertools
import json
from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

from prefetch._batch.ownership import snapshot
from prefetch._errors import note_stage
from prefetch._runtime.stage import Stage, name_of
from prefetch._stages.holding import Held, ReplayWindow, replaying
from prefetch._state.cursor import Pairs
from prefetch._state.document import json_fault, json_text

Step = Callable[[Iterator[Any], Any], Generator[Any, None, Any]]


def apply(upstream: Stage[Any], fn: Step, state: object, given_name: str | None) -> Stage[Any]:
    name = given_name or f"apply({name_of(fn)})"
    first_state = _as_text(state, name)

    def calls(window: ReplayWindow[Any]) -> Pairs[Any]:
        """One function, since each Python frame here lowers the limit on stages."""
        given, is_anchor_spent, text = window.saved_stage_state or (0, False, first_state)
        for number, segment in enumerate(window.segments()):
            items = _Items(segment)
            if number:  # The input had ended here. Only more items are worth another call.
                items.look_ahead()
            elif is_anchor_spent:
                next(items)
            while not items.has_ended:
                window.scope.check()
                items.first = None
                outputs = start_call(items, text)
                with contextlib.closing(outputs):
                    for count in itertools.count(1):
                        try:
                            box = [next(outputs)]
                        except StopIteration as end:
                            next_state = end.value
                            break
                        except Exception as error:
                            if error is not items.error:
                                note_stage(error, given_name)
                            items.error = None  # Its frames hold the items.
                            raise
                        items.raise_error()
                        if count > given:
                            anchor, is_spent = items.anchor()
                            box[0] = snapshot(box) if window.scope.place.held else box[0]
                            yield box.pop(), window.cursor(anchor, (count, is_spent, text))
                items.raise_error()
                if count == 1 and not items.first and not items.has_ended:
                    raise RuntimeError(
                        f"A call of {name} read no item and yielded none, so it would be called "
                        "for ever. Read at least one of its items in each call."
                    )
                given = 0
                text = _as_text(next_state, name)

    def start_call(items: _Items, text: str) -> Generator[Any, None, Any]:
        """The function always gets its state from JSON, as it does after a resume."""
        outputs = fn(items, json.loads(text))
        if not isinstance(outputs, Generator):
            raise TypeError(
                f"The function of {name} returned {type(outputs).__name__}. Make it a "
                "generator, which yields items and returns its next state."
            )
        return outputs

    return replaying(upstream, name, calls, "apply", upstream.output.remade())


class _Items:
    """What the user's function reads. It remembers an error, which that function may catch.

    Attributes:
        first: The first item that the current call has read.
    """

    def __init__(self, segment: Iterator[Held[Any]]) -> None:
        self.first: Held[Any] | None = None
        self.has_ended = False
        self.error: BaseException | None = None
        self._segment = segment
        self._latest: Held[Any] | None = None
        self._ahead: Held[Any] | None = None

    def look_ahead(self) -> None:
        self._ahead = next(self._segment, None)
        self.has_ended = self._ahead is None

    def anchor(self) -> tuple[Held[Any] | None, bool]:
        """Where a replay of this call starts, and whether that item was an earlier call's.

        It never starts after the last item, or it could not find the input's end where it was.
        """
        own = self.first or self._ahead
        return own or self._latest, own is None and self._latest is not None

    def raise_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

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


def _as_text(state: object, name: str) -> str:
    if fault := json_fault(state):
        raise TypeError(
            f"JSON cannot hold the state of {name}, since {fault}. Use numbers, strings, lists and "
            "dicts, as with array.tolist()."
        )
    return json_text(state)
