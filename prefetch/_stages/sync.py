"""Keeps hosts in step when their streams differ in length."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from prefetch._batch.leaves import Arrays
from prefetch._batch.masks import Masks, find_masks
from prefetch._devices import agreement
from prefetch._runtime import threads
from prefetch._runtime.scope import Cancelled, Scope
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, resumable
from prefetch._state import splits
from prefetch._state.cursor import Cursor, Pairs, epoch_of, pop
from prefetch._types import Batch, Path

_BATCH, _FINISHED, _FAILED = range(3)
_MOST_POINTS = 1024


class _Report(NamedTuple):
    """How one host stands before a step."""

    status: int
    layout: int  # A digest.
    # The next checkpoint of what `for_host` has split, if there is one.
    waiting: int = 0
    point: int = 0
    point_again: int = 0  # A second digest, since a long run has many points.
    checksum: int = 0
    is_proof: int = False

    @property
    def has_had_no_batch(self) -> bool:
        return self.layout == agreement.text_digest("")


class _Talk:
    """The collective of each step. Every host hears the same, so all come to one conclusion.

    Args:
        first_epoch: What to count epochs from, so that hosts which are in different ones compare.
        is_one_part_each: If not, the program may give groups of hosts different data.
    """

    def __init__(
        self, scope: Scope, first_epoch: int, is_one_part_each: Callable[[], bool]
    ) -> None:
        self._run = scope.run
        self._first_epoch = first_epoch
        self._is_one_part_each = is_one_part_each
        self._checksums: dict[
            object, tuple[int, int]
        ] = {}  # The first host at each point, and its.
        self._checkpoints = splits.new_queue()
        if jax.process_count() > 1:
            scope.run.splits = self._checkpoints

    def exchange(self, status: int, layout: str) -> list[_Report]:
        own = self._with_checkpoint(_Report(status, agreement.text_digest(layout)))
        reports = [_Report(*each) for each in agreement.exchange(*own)]
        for host, report in enumerate(reports):
            if report.status == _FAILED:
                raise RuntimeError(
                    f"The input of host {host} failed, so every host stops. Its own log has the "
                    "error."
                )
        for host, report in enumerate(reports):
            if report.waiting:
                self._compare(host, report)
        return reports

    def finish(self, reports: list[_Report], status: int, layout: str) -> None:
        """Compares the checkpoints that were still waiting at the last step."""
        for _ in range(1, max(report.waiting for report in reports)):
            self.exchange(status, layout)

    def _with_checkpoint(self, report: _Report) -> _Report:
        waiting = len(self._checkpoints)
        if not waiting:
            return report
        label, epoch, items, checksum, are_names = self._checkpoints.popleft()
        point = f"{label} {epoch - self._first_epoch} {items}"
        return report._replace(
            waiting=waiting,
            point=agreement.text_digest(point),
            point_again=agreement.text_digest(point * 2),
            checksum=checksum - 2**31,
            is_proof=int(are_names and self._is_one_part_each()),
        )

    def _compare(self, host: int, report: _Report) -> None:
        point = (report.point, report.point_again)
        first, checksum = self._checksums.setdefault(point, (host, report.checksum))
        if len(self._checksums) > _MOST_POINTS:
            del self._checksums[next(iter(self._checksums))]
        if checksum == report.checksum or first == host:
            return
        message = (
            f"for_host splits another sequence on host {host} than on host {first}, so items are "
            "lost and repeated. Give all hosts the same items in the same order, as with "
            "sorted(os.listdir(folder)), and the same seeds and epoch."
        )
        if report.is_proof:
            raise ValueError(message)
        self._run.warn_once("split", message)


def sync_hosts(upstream: Stage[Batch], on_end: str) -> Stage[Batch]:
    masks = upstream.output.masks

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        # With the cursor goes the one before it, from which a finished host can read a model.
        cursor, before = pop(cursor, None)
        talk = _Talk(scope, 0 if scope.run.is_resumed else epoch_of(cursor), is_one_part_each)
        return steps(_Host(scope, cursor, before, masks if on_end == "pad" else None), talk)

    def is_one_part_each() -> bool:
        share = upstream.output.share
        return share is None or share.hosts.count == jax.process_count()

    def steps(host: _Host, talk: _Talk) -> Pairs[Batch]:
        while True:
            if threads.in_background():
                raise RuntimeError(
                    "sync_hosts is being read on a background thread, where a collective can hang "
                    "or give wrong numbers. Read it from the thread that runs the step."
                )
            status, batch = _advance_or_tell_others(host)
            reports = talk.exchange(status, host.layout)
            statuses = [report.status for report in reports]
            if _BATCH not in statuses:
                talk.finish(reports, status, host.layout)
                return
            if on_end == "stop" and _FINISHED in statuses:
                talk.finish(reports, status, host.layout)
                _check_all_have_begun(reports)
                return
            if any(report.has_had_no_batch for report in reports):
                host.share_model(donor=statuses.index(_BATCH))
                reports = talk.exchange(status, host.layout)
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
        agreement.exchange(*_Report(_FAILED, 0))
        raise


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
