"""Keeps hosts in step when their streams differ in length."""

from collections.abc import Hashable, Mapping
from typing import Any

import jax

from prefetch._batch.leaves import Arrays
from prefetch._batch.padding import DEFAULT_MASK_KEY
from prefetch._batch.types import Batch
from prefetch._core.cursor import Cursor, Pair, Pairs, pop
from prefetch._core.traits import Execution, resumable
from prefetch._devices import agreement
from prefetch._runtime import threads
from prefetch._runtime.scope import Cancelled, Scope
from prefetch._runtime.stage import Stage

_BATCH, _FINISHED, _FAILED = range(3)


def sync_hosts(upstream: Stage[Batch], on_end: str) -> Stage[Batch]:
    masks = list(upstream.output.masks)

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        # With the cursor goes the one before it, from which a finished host can read a model.
        cursor, before = pop(cursor, None)
        return steps(_Host(scope, cursor, before, masks if on_end == "pad" else None))

    def steps(host: _Host) -> Pairs[Batch]:
        while True:
            if threads.in_background():
                raise RuntimeError(
                    "sync_hosts is being read on a background thread, where a collective can hang "
                    "or give wrong numbers. Read it from the thread that runs the step."
                )
            try:
                status, batch = host.advance()
            except Cancelled:
                raise
            except BaseException:
                agreement.exchange(_FAILED, 0)
                raise
            reports = agreement.exchange(status, agreement.digest(host.layout))
            statuses = [each for each, _ in reports]
            if _FAILED in statuses:
                raise RuntimeError(
                    f"The input of host {statuses.index(_FAILED)} failed, so every host stops. "
                    "Its own log has the error."
                )
            if _BATCH not in statuses:
                return
            _check_all_have_begun(reports)
            if on_end == "stop" and _FINISHED in statuses:
                return
            _check_layouts(reports, host.layout)
            yield batch if status == _BATCH else host.masked_batch(), (*host.cursor, host.before)

    def order() -> str:
        return f"sync_hosts({on_end}, host {jax.process_index()} of {jax.process_count()})"

    return upstream.then(
        "sync_hosts",
        run,
        order=resumable(order),
        execution=Execution(collective=True, runs_user_code=False),
        output=upstream.output.regrouped(),
    )


class _Host:
    """This host's input. With `masks`, it keeps a copy of a real batch to model masked ones on."""

    def __init__(
        self, scope: Scope, cursor: Cursor, before: Cursor | None, masks: list[Hashable] | None
    ) -> None:
        self._scope, self._masks, self._pairs = scope, masks, scope.open(cursor)
        self.cursor, self.before = cursor, before
        self.layout = ""  # Of the last batch. Empty until there has been one.
        self._model: Any = None

    def advance(self) -> tuple[int, Any]:
        if pair := next(self._pairs, None):
            self._note(pair[0])
            self.before, self.cursor = self.cursor, pair[1]
            return _BATCH, pair[0]
        if self.before and not self.layout:
            again: Pair[Batch] | None = next(self._scope.open(self.before), None)
            if again:
                self._note(again[0])
        return _FINISHED, None

    def masked_batch(self) -> Any:
        path = self._mask_path(self._model)
        return Arrays(self._model).map(lambda leaf: agreement.clone(leaf, zeros=leaf.path == path))

    def _note(self, batch: Any) -> None:
        arrays = Arrays(batch)
        layout, previous = agreement.layout(arrays), self.layout
        if self._masks is not None and layout != previous:
            if self._mask_path(batch) not in [leaf.path for leaf in arrays.leaves]:
                raise ValueError(
                    "sync_hosts('pad') needs batches with a mask, to mark the ones that it adds. "
                    "Put pad_and_mask or pad_last=True before it, or use on_end='stop'."
                )
            self._model = arrays.map(agreement.clone)
        self.layout = layout

    def _mask_path(self, batch: Any) -> tuple[Any, ...] | None:
        if isinstance(batch, Mapping):
            key = self._masks[-1] if self._masks else None
            return (DEFAULT_MASK_KEY if key is None else key,)
        # Without a stage that pads, the second of a pair is as likely to be the labels.
        return (1,) if self._masks and type(batch) is tuple and len(batch) == 2 else None


def _check_all_have_begun(reports: list[list[int]]) -> None:
    if (empty := [_FINISHED, agreement.digest("")]) in reports:
        raise ValueError(
            f"Host {reports.index(empty)} has no batch at all, while others do. Give every host "
            "some data, or use DataLoader(hosts=..., pad_last=True)."
        )


def _check_layouts(reports: list[list[int]], layout: str) -> None:
    mine = agreement.digest(layout)
    if others := [host for host, (_, theirs) in enumerate(reports) if theirs != mine]:
        raise ValueError(
            f"Shapes differ between hosts: this one has {layout}, unlike host {others[0]}. "
            "Pad every batch to one shape, with pad_and_mask or Pad(sizes=[size])."
        )
