"""Sorts a pass's workers by what they need, so that no turn has to look at them all."""

from collections.abc import Iterator

from prefetch._processes.worker_set import WorkerProcess


class Roster:
    """Workers go by their numbers.

    Attributes:
        starting: Those that have not answered `Begin`.
        busy: Those that are awaited.
        available: Those with no request, and those with one, while they may be given another.
    """

    def __init__(self) -> None:
        self.members: dict[int, WorkerProcess] = {}
        self.starting: set[int] = set()
        self.busy: set[int] = set()
        self.available: tuple[dict[int, WorkerProcess], ...] = ({}, {})
        self._changed: dict[int, WorkerProcess] = {}

    def add(self, member: WorkerProcess) -> None:
        self.members[member.worker] = member
        self.starting.add(member.worker)
        self.note_change(member.worker)

    def remove(self, worker: int) -> None:
        del self.members[worker]
        self._changed.pop(worker, None)
        self._forget(worker)

    def clear(self) -> None:
        for worker in list(self.members):
            self.remove(worker)

    def note_change(self, worker: int) -> None:
        self._changed[worker] = self.members[worker]

    def note_change_to_all(self) -> None:
        self._changed.update(self.members)

    def take_changed(self) -> Iterator[WorkerProcess]:
        while self._changed:
            yield self._changed.pop(next(iter(self._changed)))

    def sort(self, member: WorkerProcess) -> None:
        """Notes how busy it is now."""
        worker = member.worker
        self._forget(worker)
        if member.pending:
            self.busy.add(worker)
        if worker not in self.starting and len(member.pending) < len(self.available):
            self.available[len(member.pending)][worker] = member

    def _forget(self, worker: int) -> None:
        self.busy.discard(worker)
        for available in self.available:
            available.pop(worker, None)
