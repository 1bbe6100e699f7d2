"""Decides what the death of a worker process costs: a record, one of `max_errors`, or the pass."""

from absl import logging

from prefetch._memory.shared_files import IDLE, JOINING
from prefetch._processes.schedule import Scheduler
from prefetch._processes.worker_set import WorkerProcess


class Deaths:
    """Those of one pass. Each method returns if the worker is to be replaced, or else raises.

    They take a sentence on `what` has happened, less its end, and `advice` to add after that.
    """

    def __init__(self, schedule: Scheduler, max_errors: int, is_replaceable: bool) -> None:
        self._schedule = schedule
        self._excuses_left = max_errors
        self._is_replaceable = is_replaceable
        self._joins_tried_again: set[str] = set()

    def at_start(self, what: str, advice: str) -> None:
        self._excuse(what, "as it started", advice)

    def at_work(self, member: WorkerProcess, what: str, advice: str) -> None:
        _, request, position, part = member.process.status.numbers[:4]
        where = self._schedule.whereabouts(member, request, position, part)
        if not self._is_replaceable:
            raise RuntimeError(f"{what} on {where or 'no record'}.{advice}")
        if part == JOINING and self._excuses_left and where not in self._joins_tried_again:
            # No record is to blame, and it may have been killed from outside. So it is tried again.
            self._joins_tried_again.add(where)
            part = IDLE
        if part == IDLE:
            self._excuse(what, "between two records", advice)
        self._schedule.recover(member, request, position, part, (what, advice))

    def _excuse(self, what: str, when: str, advice: str) -> None:
        """Counts a death for which no record is to blame."""
        if not self._excuses_left:
            raise RuntimeError(f"{what} {when}.{advice}") from None
        self._excuses_left -= 1
        logging.warning("prefetch: %s outside any record, and has been replaced.", what)
