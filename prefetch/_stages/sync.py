"""Keeps hosts in step when their streams differ in length."""

from typing import NamedTuple

import jax

from prefetch._batch.leaves import Arrays
from prefetch._batch.masks import Masks, find_masks
from prefetch._devices import agreement
from prefetch._runtime import threads
from prefetch._runtime.scope import Cancelled, Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, resumable
from prefetch._state.cursor import Cursor, Pairs, pop
from prefetch._types import Batch, Path

_BATCH, _FINISHED, _FAILED = range(3)


class _Report(NamedTuple):
    """How one host stands before a step."""

    status: int
    layout: int  # A digest.

    @property
    def has_had_no_batch(self) -> bool:
        return self.layout == agreement.text_digest("")


def sync_hosts(upstream: Stage[Batch], on_end: str) -> Stage[Batch]:
    masks = upstream.output.masks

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
            status, batch = _advance_or_tell_others(host)
            reports = _exchange(status, host.layout)
            statuses = [report.status for report in reports]
            if _BATCH not in statuses:
                return
            if on_end == "stop" and _FINISHED in statuses:
                _check_all_have_begun(reports)
                return
            if any(report.has_had_no_batch for report in reports):
                host.share_model(donor=statuses.index(_BATCH))
                reports = _exchange(status, host.layout)
            _check_layouts(reports, host.layout)
            if status == _FINISHED:
                batch = host.masked_batch()
            yield batch, (*host.cursor, host.before)

    def order() -> str:
        return f"sync_hosts({on_end}, host {jax.process_index()} of {jax.process_count()})"

    return upstream.then(
        "sync_hosts",
        run,
        order=resumable(order),
        execution=Execution(collective=True),
        output=upstream.output.regrouped(),
    )


class _Host:
    """This host's input. With `masks`, it keeps a copy of a real batch to model masked ones on."""

    def __init__(
        self, scope: Scope, cursor: Cursor, before: Cursor | None, masks: Masks | None
    ) -> None:
        self._scope = scope
        self._masks = masks
        self._pairs = scope.open(cursor)
        self._model: Batch | None = None
        self._mask_paths: set[Path] = set()
        self.cursor = cursor
        self.before = before
        self.layout = ""  # Of the last batch. Empty until there has been one.

    def advance(self) -> tuple[int, Batch | None]:
        for batch, after in self._pairs:
            self._note(batch)
            self.before = self.cursor
            self.cursor = after
            return _BATCH, batch
        if self.before and not self.layout:  # It had finished before the state was saved.
            last = next(self._scope.open(self.before), None)
            if last is not None:
                self._note(last[0])
        return _FINISHED, None

    def share_model(self, donor: int) -> None:
        """A collective, after which a host that has never had a batch has one of the donor's."""
        self._note(agreement.borrow_model(self._model, donor))

    def masked_batch(self) -> Batch:
        paths = self._mask_paths
        return Arrays(self._model).map(lambda leaf: agreement.clone(leaf, zeros=leaf.path in paths))

    def _note(self, batch: Batch) -> None:
        arrays = Arrays(batch)
        layout = agreement.layout(arrays)
        if self._masks is not None and layout != self.layout:
            self._mask_paths = {leaf.path for leaf in find_masks(batch, arrays, self._masks)}
            if not self._mask_paths:
                raise ValueError(
                    "sync_hosts('pad') needs batches with a mask, to mark the ones that it adds. "
                    "Put pad_and_mask or pad_last=True before it, or use on_end='stop'."
                )
            self._model = arrays.map(agreement.clone)
        self.layout = layout


def _advance_or_tell_others(host: _Host) -> tuple[int, Batch | None]:
    try:
        return host.advance()
    except Cancelled:
        raise
    except BaseException:
        agreement.exchange(_FAILED, 0)
        raise


def _exchange(status: int, layout: str) -> list[_Report]:
    reports = [_Report(*each) for each in agreement.exchange(status, agreement.text_digest(layout))]
    for host, report in enumerate(reports):
        if report.status == _FAILED:
            raise RuntimeError(
                f"The input of host {host} failed, so every host stops. Its own log has the error."
            )
    return reports


def _check_all_have_begun(reports: list[_Report]) -> None:
    for host, report in enumerate(reports):
        if report.has_had_no_batch:
            raise ValueError(
                f"Host {host} has no batch at all, so the others would stop before their first. "
                "Give every host some data, or use on_end='pad'."
            )


def _check_layouts(reports: list[_Report], layout: str) -> None:
    for host, report in enumerate(reports):
        if report.layout != agreement.text_digest(layout):
            raise ValueError(
                f"Shapes differ between hosts: this one has {layout}, unlike host {host}. "
                "Pad every batch to one shape, with pad_and_mask or Pad(sizes=[size])."
            )
