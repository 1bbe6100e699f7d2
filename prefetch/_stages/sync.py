"""Keeps hosts in step when their streams differ in length."""

import collections
from typing import NamedTuple

import jax

from prefetch._batch.leaves import Arrays
from prefetch._batch.padding import has_row_mask, padding_batch
from prefetch._devices import collectives
from prefetch._runtime import threads
from prefetch._runtime.scope import Cancelled, Scope, SplitChecksum
from prefetch._runtime.stage import Stage
from prefetch._runtime.traits import Execution, Output, resumable
from prefetch._state.cursor import Cursor, Pairs, epoch_of, pop
from prefetch._types import Batch

_BATCH, _FINISHED, _FAILED = range(3)
_MOST_POINTS = 1024
_MOST_WAITING = 256


class _Status(NamedTuple):
    """What one host tells the others before a step."""

    status: int
    layout: int  # A digest.
    # The next checkpoint of the sequence that `for_host` splits, if any is waiting.
    waiting: int = 0
    point: int = 0
    point_again: int = 0  # A second digest, since a long stream has many points.
    checksum: int = 0

    @property
    def has_had_no_batch(self) -> bool:
        return self.layout == collectives.text_digest("")


class _StatusExchange:
    """The collective of each step. All hosts get the same statuses, so they all decide alike.

    Args:
        first_epoch: Epochs are counted from this, so that hosts in different ones still compare.
    """

    def __init__(self, scope: Scope, first_epoch: int) -> None:
        self._first_epoch = first_epoch
        # Maps a checkpoint to the first host that reported it, and that host's checksum.
        self._checksums: dict[object, tuple[int, int]] = {}
        self._checkpoints = collections.deque[SplitChecksum](maxlen=_MOST_WAITING)
        if jax.process_count() > 1:
            scope.context.splits = self._checkpoints

    def __call__(self, status: int, layout: str) -> list[_Status]:
        own = (status, collectives.text_digest(layout), *self._next_checkpoint())
        reports = [_Status(*each) for each in collectives.exchange(*_Status(*own))]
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

    def _next_checkpoint(self) -> tuple[int, ...]:
        waiting = len(self._checkpoints)
        if not waiting:
            return ()
        label, epoch, items, checksum = self._checkpoints.popleft()
        point = f"{label} {epoch - self._first_epoch} {items}"
        return waiting, *map(collectives.text_digest, (point, point * 2)), checksum - 2**31

    def _compare(self, host: int, report: _Status) -> None:
        point = (report.point, report.point_again)
        first, checksum = self._checksums.setdefault(point, (host, report.checksum))
        if len(self._checksums) > _MOST_POINTS:
            del self._checksums[next(iter(self._checksums))]
        if checksum != report.checksum and first != host:
            raise ValueError(
                f"for_host splits another sequence on host {host} than on host {first}, so items "
                "would be lost and repeated. Give all hosts the same items in the same order, as "
                "with sorted(os.listdir(folder)), and the same seeds and epoch. Put unseeded "
                "augmentation after for_host."
            )


def sync_hosts(upstream: Stage[Batch], on_end: str) -> Stage[Batch]:
    padded = upstream.output if on_end == "pad" else None

    def run(scope: Scope, cursor: Cursor) -> Pairs[Batch]:
        # The previous cursor is saved too, so that a finished host can read a batch to copy.
        cursor, before = pop(cursor, None)
        exchange = _StatusExchange(scope, 0 if scope.context.is_resumed else epoch_of(cursor))
        return steps(_Host(scope, cursor, before, padded), exchange)

    def steps(host: _Host, exchange: _StatusExchange) -> Pairs[Batch]:
        while True:
            check_thread("sync_hosts")
            try:
                status, batch = host.advance()
            except BaseException as error:
                if not isinstance(error, Cancelled):
                    collectives.exchange(*_Status(_FAILED, 0))
                raise
            reports = exchange(status, host.layout)
            statuses = [report.status for report in reports]
            if _BATCH not in statuses or (on_end == "stop" and _FINISHED in statuses):
                for _ in range(1, max(report.waiting for report in reports)):
                    exchange(status, host.layout)  # Compares the checkpoints that are left.
                if _BATCH in statuses:
                    _check_all_have_begun(reports)
                return
            if any(report.has_had_no_batch for report in reports):
                host.share_padding(donor=statuses.index(_BATCH))
                reports = exchange(status, host.layout)
            _check_layouts(reports, host.layout)
            if status == _FINISHED:
                batch = Arrays(host.padding).map(collectives.clone)
            yield batch, (*host.cursor, host.before)

    def order() -> str:
        # A state by virtual shard is not tied to a number of hosts.
        if any(stage.order.describe().startswith("from_shards") for stage in upstream.walk()):
            return f"sync_hosts({on_end})"
        return f"sync_hosts({on_end}, host {jax.process_index()} of {jax.process_count()})"

    return upstream.then(
        "sync_hosts",
        run,
        order=resumable(order),
        execution=Execution(collective=True, holds=False),
        output=upstream.output.regrouped(),
    )


def check_thread(name: str) -> None:
    if threads.in_background():
        raise RuntimeError(
            f"{name} is running on a background thread, where a collective can hang or give wrong "
            "numbers. Use it on the thread that runs the step."
        )


class _Host:
    """This host's input. Given what its batches are like, it keeps a padding batch ready."""

    def __init__(
        self, scope: Scope, cursor: Cursor, before: Cursor | None, padded: Output | None
    ) -> None:
        self._scope = scope
        self._padded = padded
        self._pairs = scope.open(cursor)
        self.padding: Batch | None = None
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

    def share_padding(self, donor: int) -> None:
        """A collective that gives the donor's padding batch to each host that has had no data."""
        self.padding = collectives.borrow_model(self.padding, donor)
        self.layout = collectives.layout(Arrays(self.padding))

    def _note(self, batch: Batch) -> None:
        arrays = Arrays(batch)
        layout = collectives.layout(arrays)
        if self._padded is not None and layout != self.layout:
            masks = self._padded.masks
            if not has_row_mask(arrays, masks or [None]):
                raise ValueError(
                    "sync_hosts('pad') needs batches with a mask, to mark the ones that it adds. "
                    "Put pad_and_mask or pad_last=True before it and keep its mask, or use "
                    "on_end='stop'."
                )
            padding = padding_batch(arrays, self._padded.mapped or not masks)
            self.padding = Arrays(padding).map(collectives.clone)
        self.layout = layout


def _check_all_have_begun(reports: list[_Status]) -> None:
    for host, report in enumerate(reports):
        if report.has_had_no_batch:
            raise ValueError(
                f"Host {host} has no batch at all, so the others would stop before their first. "
                "Give every host some data, or use on_end='pad'."
            )


def _check_layouts(reports: list[_Status], layout: str) -> None:
    for host, report in enumerate(reports):
        if report.layout != collectives.text_digest(layout):
            raise ValueError(
                f"Shapes differ between hosts: this one has {layout}, unlike host {host}. "
                "Pad every batch to one shape, with pad_and_mask or Pad(sizes=[size])."
            )
