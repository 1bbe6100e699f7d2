"""Lets streams take turns with an iterator or a dataset that the program holds."""

import contextlib
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Generic, TypeVar

from prefetch._interpreter import is_shared
from prefetch._memory.memory import ORDINARY
from prefetch._runtime import threads
from prefetch._runtime.leftovers import Leftovers, Loan, Raised, TakenOver
from prefetch._runtime.reader import reader_of
from prefetch._runtime.scope import Scope
from prefetch._runtime.threads import Waiting, in_turn
from prefetch._state.history import History

T = TypeVar("T")

_END: Any = object()
OVERLAP_SECONDS = 2.0
STUCK_SECONDS = 30.0


class ByIdentity(Generic[T]):
    """A value for each of the user's objects, which need not be hashable.

    An entry lasts while someone holds its value.
    """

    def __init__(self) -> None:
        self._values: weakref.WeakValueDictionary[int, T] = weakref.WeakValueDictionary()
        self._kept: dict[int, list[object]] = {}

    def get(self, thing: object) -> T | None:
        return self._values.get(id(thing))

    def set(self, thing: object, value: T) -> None:
        self._values[id(thing)] = value

    def keep_with(self, thing: object, value: T) -> T:
        """Like `setdefault`, and keeps the value alive for as long as `thing` is in use."""
        with _guards.setdefault(threads.process, threading.Lock()):
            if (known := self._values.setdefault(id(thing), value)) is not value:
                return known
        try:
            weakref.finalize(thing, self._values.pop, id(thing), value)  # Its id will be reused.
        except TypeError:  # No weak reference: keep `thing` until nobody else holds it.
            self.drop_unused()
            self._kept[id(thing)] = [thing, value]
        return value

    def drop_unused(self) -> None:
        for key, box in self._kept.copy().items():
            if not is_shared(box):
                self._kept.pop(key, None)


# By process, since a lock may be held at the moment of a fork.
_guards: dict[object, threading.Lock] = {}
_leftovers: dict[object, ByIdentity[Leftovers]] = {}
# Each object in use, and the scope that uses it, by an event that is set when that use ends.
_visits: dict[threading.Event, tuple[object, Scope]] = {}


class Borrowed(Generic[T]):
    """An iterator that was made elsewhere, and that the program may still hold.

    Args:
        box: Holds the iterator. Only a count of references says who else does.
        take: Gives the item in a box as the stream's own. None if the stream needs no `Loan`,
            since a new loop over the iterator would not go on where this one stops.

    Attributes:
        loan: The account of what has been read, so that another stream loses none of it.
    """

    def __init__(
        self, scope: Scope, box: list[Iterator[T]], take: Callable[[list[T]], T] | None
    ) -> None:
        self._is_only_ours = not is_shared(box)
        self._scope = scope
        self._box = box
        self._take = take
        self._reader = reader_of(box[0])
        self._known = _leftovers.setdefault(threads.process, ByIdentity())
        self.loan: Loan | None = None
        self._leftovers = Leftovers()
        if self._reader is not None:
            self._leftovers = self._reader.context.leftovers
        elif self._is_only_ours and self._known.get(box[0]) is None:
            self._take = None
        else:
            self._leftovers = self._known.keep_with(box[0], self._leftovers)
        if self._take is not None:
            self.loan = Loan(scope.context, scope.place.one_for_one, History(scope.label + "l"))

    def items(self) -> Iterator[T]:
        if self._reader is not None and self._is_only_ours:
            self._scope.on_cancel(self._reader.cancel)
        try:
            while True:
                # The thread of a dropped stream may still be inside the generator.
                box = in_turn(self._leftovers.turn, self._read)
                if box is None:
                    time.sleep(0.001)
                elif box[0] is _END:
                    break
                else:
                    yield box.pop()
            self._scope.check()
        finally:
            self._give_back()

    def _read(self) -> list[Any] | None:
        """The next item in a box. None while another stream has yet to hand on its items."""
        self._scope.check()
        loan = self.loan
        if loan is None or self._take is None:
            return [self._next()]
        leftovers = self._leftovers
        loan.forget_delivered()
        if not loan.read:
            leftovers.take_over(loan.context)
        if not loan.read or len(leftovers.loans) > 1:
            if not leftovers.collect():
                return None
            if loan not in leftovers.loans:
                leftovers.check(self._box[0])
                leftovers.loans.append(loan)
                if self._reader is not None:
                    self._reader.memory.forward_to(self._scope.memory)
        try:
            box = [leftovers.items.popleft() if leftovers.items else self._next()]
            if type(box[0]) is Raised:
                raise box.pop().error
        except Exception as error:
            if loan.kept is not None and type(error) is not TakenOver:
                loan.add(Raised(error))
            raise
        if box[0] is not _END:
            box[0] = self._take(box)
            loan.add(box[0])
        return box

    def _next(self) -> Any:
        """A timeout that an inner stream survives must not end the outer one."""
        while True:
            try:
                return next(self._box[0], _END)
            except TimeoutError as error:
                if self._reader is None or error is self._reader.error:
                    raise
                self._scope.stall(str(error))
                self._scope.check()

    def _give_back(self) -> None:
        """Closes the iterator now, or free-threaded Python would on the thread that made it."""
        reader, self._reader = self._reader, None
        if reader is not None and self._leftovers.loans[-1:] in ([], [self.loan]):
            reader.memory.forward_to(ORDINARY)  # Unless a later stream has taken over.
        try:
            if self._is_only_ours or not is_shared(self._box):
                if reader is not None:
                    reader.abandon()
                elif isinstance(self._box[0], types.GeneratorType):
                    self._box[0].close()
        finally:
            del reader
            self._box.clear()
            if self.loan is not None:
                self.loan.has_iterator = False
            self._known.drop_unused()


@contextlib.contextmanager
def in_use(scope: Scope, subject: object) -> Iterator[None]:
    """Marks `subject` as in use, once the threads of cancelled scopes have left it."""
    with visiting(scope, subject):
        wait_for_cancelled_readers(scope, subject)
        yield


@contextlib.contextmanager
def visiting(scope: Scope, subject: object) -> Iterator[None]:
    """Records that this thread may be running `subject`'s code."""
    left = threading.Event()
    _visits[left] = (_identity(subject), scope)
    try:
        yield
    finally:
        del _visits[left]
        left.set()


def wait_for_cancelled_readers(scope: Scope, subject: object) -> None:
    """Waits for cancelled threads to leave `subject`, whose readers may share one open file.

    A plain function has no state of its own, and what several workers share is thread-safe. So a
    thread that is stuck in one of those holds up the next reader only briefly.
    """
    identity = _identity(subject)
    is_reentrant = isinstance(subject, types.FunctionType | partial) or scope.meter.workers > 1
    deadline = time.monotonic() + (OVERLAP_SECONDS if is_reentrant else STUCK_SECONDS)
    for left, (visited, visitor) in _visits.copy().items():
        while visited == identity and visitor.cancelled and not left.is_set():
            scope.check()
            if time.monotonic() < deadline:
                with Waiting("turn"):
                    left.wait(0.05)
            elif is_reentrant:
                return
            else:
                raise RuntimeError(
                    f"{scope.meter.name} has waited {STUCK_SECONDS:g} s for the thread of a closed "
                    "stream, which is stuck in the same object. Two threads at once could mix up "
                    "its records. Make a new object for the new stream."
                )


def _identity(subject: object) -> tuple[object, int]:
    if isinstance(subject, types.MethodType):
        subject = subject.__self__
    return threads.process, id(subject)
