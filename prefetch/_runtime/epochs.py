"""Decides which epoch each stream of a pipeline starts in."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from prefetch._runtime.stage import Stage
from prefetch._state.cursor import Position, epoch_of, start_of

_MOST_SIGNATURES = 1024

# For the inputs of a mix that are in an epoch of their own, how far ahead they are.
Shifts = dict[Stage[Any], int]


class Epochs:
    """The epoch count of a source, shared by all the pipelines that are built on it.

    A new stream starts after the last epoch of both the source's previous stream and its own
    pipeline's. Only delivered items count, so the timing of read-ahead cannot change the order.

    Args:
        inputs: For a mix, each input with its own count, in which an epoch may be named.
    """

    def __init__(self, inputs: Sequence[tuple[Stage[Any], "Epochs"]] = ()) -> None:
        self.named: int | None = None
        self._inputs = inputs
        self._last: Position | None = None
        self._last_of_pipeline = weakref.WeakKeyDictionary[Stage[Any], Position]()
        # A loop may rebuild its pipeline for each epoch, so its stages' names identify it too.
        self._last_of_signature: dict[tuple[str, ...], Position] = {}
        self._lock = threading.Lock()

    def begin(
        self, last: Stage[Any], saved: Position | None, epoch: int | None
    ) -> tuple[Position, Shifts]:
        """Starts a stream that ends in `last`: from `saved`, at `epoch`, or at the next epoch."""
        signature = tuple(stage.name for stage in last.walk() if not stage.execution.buffer)
        with self._lock:
            shifts: Shifts = {}
            if saved is not None:
                position = saved
            elif epoch is not None:
                position = Position(start_of(epoch), named=True)
            else:
                position, shifts = self._choose(last, signature)
            self._forget_names()
            self._last = self._last_of_pipeline[last] = position
            # Two pipelines may share a signature, so going back in one must not rewind the other.
            furthest = self._last_of_signature.pop(signature, position)
            goes_back = epoch is not None and epoch < furthest.next_epoch
            self._last_of_signature[signature] = furthest if goes_back else position
            if len(self._last_of_signature) > _MOST_SIGNATURES:
                del self._last_of_signature[next(iter(self._last_of_signature))]
            return position, shifts

    def _roots(self, last: Stage[Any]) -> list[tuple[Stage[Any], int | None]]:
        """Each part of the pipeline that has a count of its own, and its named epoch."""
        if self.named is not None or not self._inputs:
            return [(last, self.named)]
        return [root for each, epochs in self._inputs for root in epochs._roots(each)]

    def _forget_names(self) -> None:
        self.named = None
        for _, epochs in self._inputs:
            epochs._forget_names()

    def _choose(self, last: Stage[Any], signature: tuple[str, ...]) -> tuple[Position, Shifts]:
        roots = self._roots(last)
        named = {stage: epoch for stage, epoch in roots if epoch is not None}
        are_all_named = all(epoch is not None for _, epoch in roots)
        unnamed = set(last.walk()).difference(*(stage.walk() for stage in named))
        if self._last and not are_all_named and any(x.order.splits_a_shuffle for x in unnamed):
            raise ValueError(
                "With several hosts, each shuffled stream after the first must name its epoch: "
                "one extra loop on one host would silently give that host another order. Use "
                "iterate(epoch=n), a loader's set_epoch(n), or repeat(). To look at a first batch, "
                "use stream.peek()."
            )
        own = self._last_of_pipeline.get(last) or self._last_of_signature.get(signature)
        epoch = max((position.next_epoch for position in (self._last, own) if position), default=0)
        if are_all_named and len(set(named.values())) == 1:
            (epoch,) = set(named.values())
        shifts = {stage: each - epoch for stage, each in named.items() if each != epoch}
        return Position(start_of(epoch), bool(named)), shifts

    def __getstate__(self) -> tuple[int | None, int | None]:
        """A copy goes on from the same epoch, and counts for itself."""
        return self.named, None if self._last is None else epoch_of(self._last.cursor)

    def __setstate__(self, state: tuple[int | None, int | None]) -> None:
        Epochs.__init__(self)
        self.named, last = state
        self._last = None if last is None else Position(start_of(last))


class BasePipeline:
    """What a `Pipeline` is to the runtime: its last stage, and its count of epochs."""

    _stage: Stage[Any]
    _epochs: Epochs


def stage_of(pipeline: BasePipeline) -> Stage[Any]:
    return pipeline._stage


def epochs_of(pipeline: BasePipeline) -> Epochs:
    return pipeline._epochs


def assemble(pipeline: BasePipeline, stage: Stage[Any], epochs: Epochs) -> None:
    pipeline._stage = stage
    pipeline._epochs = epochs
