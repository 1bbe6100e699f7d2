"""Turns tasks into requests, and replies and crashes into results. It does no waiting."""

import collections
import itertools

from absl import logging

from prefetch._processes.parent.worker_set import SentRequest, WorkerProcess, WorkerSet
from prefetch._processes.wire import pickling, protocol
from prefetch._processes.wire.protocol import COLLATING, IDLE, Reply
from prefetch._workers.options import Pass
from prefetch._workers.tasks import Failure, Future

_MOST_TASKS = 32
_MOST_REQUEST_BYTES = 2**24  # For the results of several tasks.

# Beyond the read-ahead, batches may lie in this many buffers: enough for a device stage. Once the
# caller keeps more, the next ones are copied out, since each buffer takes a file descriptor.
_SPARE_BUFFERS = 12


class Scheduler:
    """Only the dispatcher's thread uses it."""

    def __init__(self, this_pass: Pass, worker_set: WorkerSet) -> None:
        scope, self._work, self._options, self._look_ahead = this_pass
        self._workers = scope.meter.workers
        self._memory = worker_set.memory
        self._costs = worker_set.costs
        self._most_buffers = self._look_ahead.size + _SPARE_BUFFERS
        self._spare_deaths = self._options.max_errors
        self._retried: set[str] = set()
        self._numbers = itertools.count()
        self._in_turn = False
        self._for_any: collections.deque[Future] = collections.deque()
        self._for_each = [collections.deque[Future]() for _ in range(self._workers)]

    def add(self, future: Future) -> int | None:
        """Queues a task. Returns the worker whose turn it is, or None if any may do it."""
        turn = self._work.turn_of(future.task, next(self._numbers))
        if turn is None:
            self._for_any.append(future)
            return None
        self._in_turn = True
        self._for_each[turn % self._workers].append(future)
        return turn % self._workers

    def has_work(self) -> bool:
        """Whether there is a task that any worker could do."""
        return bool(self._for_any)

    def has_work_for(self, worker: int) -> bool:
        return bool(self._for_each[worker])

    def assign(self, member: WorkerProcess) -> bool:
        """Posts a request to `member` if it should have one now, and says whether it did."""
        if member.pending and not self._may_queue(member):
            return False
        queue = self._queue_of(member)
        most = self._tasks_per_request()
        futures: list[Future] = []
        packets = []
        while queue and len(futures) < most:
            future = queue.popleft()
            try:
                packets.append(member.pack(future.task, "item"))
            except TypeError as error:
                future.finish(Failure(error))
            else:
                futures.append(future)
        if futures:
            # Room for the most, so that all requests can use the same buffers.
            loan = member.borrow(self._costs.buffer_bytes * most)
            member.post(protocol.RunTasks(packets), futures, loan)
        return bool(futures)

    def settle(self, sent: SentRequest, reply: Reply) -> None:
        if reply.error is not None:
            raise pickling.unpack(reply.error)
        assert reply.packets is not None
        count = len(sent.purpose)
        self._costs.learn_time(reply.seconds, count)
        self._costs.learn_size(reply.needed, count)
        shared = sent.loan
        is_scarce = shared is not None and self._memory.in_use() > self._most_buffers
        for future, packet in zip(sent.purpose, reply.packets):
            if is_scarce:
                copies = [pickling.resolve(blob, shared).copy() for blob in packet.blobs]
                packet = packet._replace(blobs=copies)
            future.times.append((reply.seconds / count, reply.cpu / count))
            future.finish(protocol.unpack_result(packet, shared))

    def recover(self, member: WorkerProcess, what: str, advice: str) -> None:
        """Queues a dead worker's tasks again, less the part that it died on. Or ends the pass.

        Args:
            what: The start of a sentence on how it died.
            advice: What to add after that sentence.
        """
        _, request, position, part = member.process.status.numbers[:4]
        requests = [sent for sent in member.pending if isinstance(sent.purpose, list)]
        futures = [future for sent in requests for future in sent.purpose]
        # While it is idle, `position` may be left from an earlier request.
        running = [sent for sent in requests if sent.number == request and part != IDLE]
        future = running[0].purpose[position] if running else None
        where = "no record"
        if future is not None:
            where = self._work.describe(future.task, None if part == COLLATING else part)
        error = RuntimeError(f"{what} on {where}.{advice}")
        if not self._work.replaceable:
            raise error
        # With no record to blame, it may have been killed from outside. So it gets a second try.
        may_retry = part == COLLATING and self._spare_deaths and where not in self._retried
        if future is None or may_retry:
            self._retried.add(where)
            self.excuse_death(what, "between two records", advice)
        elif part != COLLATING and (rest := self._work.after_crash(future.task, part, error)):
            future.task = rest
        else:
            futures.remove(future)
            future.finish(Failure(error))
        self._queue_of(member).extendleft(reversed(futures))

    def excuse_death(self, what: str, when: str, advice: str) -> None:
        """Counts against `max_errors` a death for which no record is to blame."""
        if not self._spare_deaths:
            raise RuntimeError(f"{what} {when}.{advice}") from None
        self._spare_deaths -= 1
        logging.warning("prefetch: %s outside any record, and has been replaced.", what)

    def _queue_of(self, member: WorkerProcess) -> collections.deque[Future]:
        return self._for_each[member.worker] if self._in_turn else self._for_any

    def _may_queue(self, member: WorkerProcess) -> bool:
        """Whether a busy worker should get its next request now, to save it a wait."""
        purpose = member.pending[0].purpose
        is_at_work = len(member.pending) == 1 and isinstance(purpose, list)
        return is_at_work and self._costs.is_brief(len(purpose))

    def _tasks_per_request(self) -> int:
        fitting = max(1, _MOST_REQUEST_BYTES // (self._costs.buffer_bytes + 1))
        wanted = min(self._costs.tasks_per_request(), fitting, _MOST_TASKS)
        if not self._options.single_items:
            return max(1, min(wanted, self._look_ahead.size // (2 * self._workers)))
        # Each worker has two requests, and the channel is refilled when it is half empty.
        self._look_ahead.want(4 * self._workers * wanted)
        return max(1, min(wanted, self._look_ahead.size // (4 * self._workers)))
