"""What a stage is, and the cursor that travels with each item."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from prefetch._runtime.scope import Scope

# The position after an item: its epoch, then one entry for each stage that has something to
# remember, the source's first. `(epoch,)` is the start of an epoch.
Cursor = tuple[Any, ...]
Pair = tuple[Any, Cursor]
Pairs = Iterator[Pair]
Run = Callable[["Scope", Cursor], Pairs]

ENDLESS = math.inf


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """One step of a recipe. It holds no thread and no position.

    Attributes:
        name: What reports, errors and traces call it.
        run: Opens its inputs through the scope, and returns the pairs that follow the cursor.
            It runs none of the user's code before the first pair is asked for.
        inputs: The stages that it reads.
        length: The number of items in a run, `ENDLESS`, or None if that is not known.
        order: What a saved state must agree on, or "" if the stage only passes cursors on.
        check: Called as a stream is made, to refuse it early.
        unresumable: Why no position in it can be restored, if none can.
        random: Whether it draws random numbers.
        buffer: How many items it reads ahead, on a thread of its own.
        workers: How many threads share its work.
        workers_option: The argument that sets `workers`, if there is one.
        masks: The keys under which it adds a mask.
        fresh: Whether its items' arrays are new ones that no code of the user's has seen.
        collective: Whether it talks to other hosts, which only the caller's thread may do.
    """

    name: str
    run: Run
    inputs: tuple["Stage", ...] = ()
    length: Callable[[], float | None] = lambda: None
    order: Callable[[], str] | str = ""
    check: Callable[[], None] = lambda: None
    unresumable: str = ""
    random: bool = False
    buffer: int = 0
    workers: int = 0
    workers_option: str = ""
    masks: tuple[Hashable, ...] = ()
    fresh: bool = False
    collective: bool = False

    def then(
        self,
        name: str,
        run: Run,
        *,
        length: Callable[[float], float | None] | None = lambda n: n,
        **traits: Any,
    ) -> "Stage":
        """A stage that reads this one. `length` maps this one's, where that is known."""
        if traits.get("buffer") and any(stage.collective for stage in self.walk()):
            raise ValueError(
                f"{name} would run sync_hosts on a background thread, where a collective can "
                "hang or give wrong numbers. Make sync_hosts the last stage."
            )

        def mapped() -> float | None:
            return None if length is None or (n := self.length()) is None else length(n)

        return Stage(name, run, (self,), mapped, **traits)

    def walk(self) -> Iterator["Stage"]:
        """Every stage up to and including this one, sources first."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self

    def random_stages(self) -> int:
        return sum(stage.random for stage in self.walk())

    def __str__(self) -> str:
        if len(self.inputs) == 1:
            return f"{self.inputs[0]} -> {self.name}"
        return f"{self.name}[{'; '.join(map(str, self.inputs))}]" if self.inputs else self.name


def pop(cursor: Cursor, initial: Any) -> tuple[Cursor, Any]:
    """Splits a stage's own entry from its input's cursor. At the start, that is `initial`."""
    return (cursor, initial) if len(cursor) == 1 else (cursor[:-1], cursor[-1])


def name_of(thing: Any) -> str:
    while isinstance(thing, functools.partial):
        thing = thing.func
    name = getattr(thing, "__name__", None)
    return name if isinstance(name, str) else type(thing).__name__
