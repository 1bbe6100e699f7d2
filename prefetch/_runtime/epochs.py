"""Decides which epoch each stream of a pipeline starts in."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from prefetch._runtime.stage import Stage
from prefetch._state.cursor import Position, epoch_of, start_of

_MOST_KINDS_OF_CHAIN = 1024


class Start(NamedTuple):
    """Where a run begins.

    Attributes:
        shifts: For inputs of a mix that are in an epoch of their own, how far ahead they are.
    """

    position: Position
    shifts: dict[Stage[Any], int]


class Epochs:
    """The epoch count of a root pipeline, shared by the chains made from it.

    A run starts after the last epoch that the run before it delivered from, and after the last
    that its own chain did. What a run had only read ahead does not count, so timing cannot change
    the order.

    Args:
        strict: Whether a second run must have its epoch named.
        inputs: For a mix, each input with its own count, in which an epoch may be named.
    """

    def __init__(
        self, *, strict: bool = False, inputs: Sequence[tuple[Stage[Any], "Epochs"]] = ()
    ) -> None:
        self.strict = strict
        self._inputs = inputs
        self._named: int | None = None
        self._last: Position | None = None
        self._last_of_chain: weakref.WeakKeyDictionary[Stage[Any], Position]
        self._last_of_chain = weakref.WeakKeyDictionary()
        # A loop often builds its chain anew for each epoch, so chains are known by their names too.
        self._last_of_kind: dict[tuple[str, ...], Position] = {}
        self._lock = threading.Lock()

    def name_next(self, epoch: int) -> None:
        self._named = epoch

    def begin(self, chain: Stage[Any], saved: Position | None, epoch: int | None) -> Start:
        """Starts a run of `chain`: from `saved`, at `epoch`, or else at the next epoch."""
        kind = tuple(stage.name for stage in chain.walk() if not stage.execution.buffer)
        with self._lock:
            shifts: dict[Stage[Any], int] = {}
            if saved is not None:
                position = saved
            elif epoch is not None:
                position = Position(start_of(epoch), named=True)
            else:
                position, shifts = self._choose(chain, kind)
            self.forget_names()
            self._last = self._last_of_chain[chain] = position
            # Two chains may look alike, so going back in one must not take the other with it.
            furthest = self._last_of_kind.pop(kind, position)
            goes_back = epoch is not None and epoch < furthest.next_epoch
            self._last_of_kind[kind] = furthest if goes_back else position
            if len(self._last_of_kind) > _MOST_KINDS_OF_CHAIN:
                del self._last_of_kind[next(iter(self._last_of_kind))]
            return Start(position, shifts)

    def roots(self, stage: Stage[Any]) -> list[tuple[Stage[Any], int | None, bool]]:
        """Each chain within `stage` that has a count of its own, its named epoch and strictness."""
        if self._named is not None or not self._inputs:
            return [(stage, self._named, self.strict)]
        return [root for each, epochs in self._inputs for root in epochs.roots(each)]

    def forget_names(self) -> None:
        self._named = None
        for _, epochs in self._inputs:
            epochs.forget_names()

    def _choose(
        self, chain: Stage[Any], kind: tuple[str, ...]
    ) -> tuple[Position, dict[Stage[Any], int]]:
        roots = self.roots(chain)
        splits_a_shuffle = any(stage.order.needs_one_epoch_on_all_hosts for stage in chain.walk())
        unnamed = [strict or splits_a_shuffle for _, named, strict in roots if named is None]
        if self._last and any(unnamed):
            raise ValueError(
                "With several hosts, each shuffled run after the first must name its epoch: "
                "one extra run on one host would silently give it another order. Use "
                "iterate(epoch=n), a loader's set_epoch(n), or repeat(). To look at a first batch, "
                "use stream.peek()."
            )
        own = self._last_of_chain.get(chain) or self._last_of_kind.get(kind)
        epoch = max((position.next_epoch for position in (self._last, own) if position), default=0)
        named = {stage: epoch for stage, epoch, _ in roots if epoch is not None}
        if len(set(named.values())) == 1 and not unnamed:
            (epoch,) = set(named.values())
        shifts = {stage: each - epoch for stage, each in named.items() if each != epoch}
        return Position(start_of(epoch), bool(named)), shifts

    def __getstate__(self) -> tuple[bool, int | None, int | None]:
        """A copy goes on from the same epoch, and counts for itself."""
        last = None if self._last is None else epoch_of(self._last.cursor)
        return self.strict or any(each.strict for _, each in self._inputs), self._named, last

    def __setstate__(self, state: tuple[bool, int | None, int | None]) -> None:
        strict, named, last = state
        Epochs.__init__(self, strict=strict)
        self._named = named
        if last is not None:
            self._last = Position(start_of(last))


class Chain:
    """What a `Pipeline` is to the runtime: its last stage, and its count of epochs."""

    _stage: Stage[Any]
    _epochs: Epochs


def stage_of(chain: Chain) -> Stage[Any]:
    return chain._stage


def epochs_of(chain: Chain) -> Epochs:
    return chain._epochs


def assemble(chain: Chain, stage: Stage[Any], epochs: Epochs) -> None:
    chain._stage = stage
    chain._epochs = epochs
