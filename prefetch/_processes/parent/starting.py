"""Starts the workers that a pass lacks: from the template where that is safe, or else anew.

The template is an interpreter that only imports. For each pass a fork of it unpickles the work, is
forked into the workers, and ends. So they share one copy, of which the template keeps nothing.
"""

import contextlib
import select
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from absl import logging

from prefetch._processes.parent.launch import Process
from prefetch._processes.parent.worker_set import WorkerProcess, WorkerSet
from prefetch._processes.wire import logs, pickling, protocol
from prefetch._processes.wire.settings import Settings

_LOOK_MILLISECONDS = 20


class Died(Exception):
    """Its arguments are the process's id, what became of it, and what to add to that."""


class Overdue(Exception):
    """The pass was cancelled, and can wait no longer."""


class Starter:
    """Only the dispatcher's thread uses it.

    Attributes:
        awaited: The process that it is waiting for, if any.
    """

    def __init__(
        self, worker_set: WorkerSet, settings: Settings, is_overdue: Callable[[], bool]
    ) -> None:
        self.awaited: WorkerProcess | None = None
        self._set = worker_set
        self._settings = settings
        self._is_overdue = is_overdue
        self._prepared: WorkerProcess | None = None

    def warm_up(self, workers: Sequence[int]) -> None:
        """Starts the interpreters that will be needed, and waits for none."""
        worker_set = self._set
        missing = self._missing(workers)
        if worker_set.template is not None and not worker_set.template.process.is_alive():
            worker_set.remove_template()
        if not worker_set.forks:
            for worker in missing:
                worker_set.add(worker, worker_set.spawn())
        elif missing and worker_set.template is None:
            worker_set.template = worker_set.spawn()

    def import_ahead(self, module: str) -> None:
        """Has the template begin on a module that `start` will ask of it, and does not wait."""
        template = self._set.template
        if template is not None and module not in template.modules:
            template.modules.add(module)
            template.post(protocol.Import(self._settings, module))
            with contextlib.suppress(ConnectionError):  # `start` will find that it has died.
                template.process.connection.flush()

    def start(self, workers: Sequence[int]) -> None:
        """Adds those that are missing to the set, which must have a shipment."""
        worker_set = self._set
        self.warm_up(workers)
        missing = self._missing(workers)
        if not missing:
            return
        template = worker_set.template
        assert template is not None
        if self._prepare(template):
            for worker, member in zip(missing, self._fork_workers(template, len(missing))):
                worker_set.add(worker, member)
        else:
            worker_set.forks = False
            worker_set.add(missing[0], template)
            worker_set.template = None
            self.warm_up(workers)

    def describe_death(self, member: WorkerProcess) -> tuple[str, str]:
        """What became of a process whose socket has closed, and what to add to that."""
        process = member.process
        code = process.exit_code()
        if process.is_forked and self._set.template is not None:
            with contextlib.suppress(Died, Overdue):
                code = self._ask(self._set.template, protocol.AwaitExit(process.pid))
        return process.describe_death(code)

    def _missing(self, workers: Sequence[int]) -> list[int]:
        return [worker for worker in workers if worker not in self._set.members]

    def _prepare(self, template: WorkerProcess) -> bool:
        if template is self._prepared:
            return True
        assert self._set.shipment is not None
        # With workers alive, an import that made it unfit would leave nobody to report their end.
        late = [] if self._set.members else list(self._set.late_imports)
        request = protocol.Prepare(self._settings, self._set.shipment.modules, late)
        obstacle = self._ask(template, request)
        self._prepared = template
        return _can_fork(obstacle, "imports your modules itself, since importing them")

    def _fork_workers(self, template: WorkerProcess, count: int) -> list[WorkerProcess]:
        with contextlib.ExitStack() as on_failure:

            def fork(source: WorkerProcess) -> WorkerProcess:
                process = Process(partial(self._ask, source, protocol.Fork()))
                on_failure.callback(process.close)
                member = WorkerProcess(process, self._set.memory)
                member.has_copy = source.has_copy
                return member

            first = fork(template)
            if count > 1 and self._load(first):
                members = [fork(first) for _ in range(count)]
                first.process.close()  # The template is now the parent of them all.
            else:
                members = [first, *(fork(template) for _ in range(count - 1))]
            on_failure.pop_all()
        return members

    def _load(self, member: WorkerProcess) -> bool:
        """Whether it can then be forked."""
        assert self._set.shipment is not None
        request = protocol.Load(self._set.shipment)
        obstacle = self._ask(member, request, [self._set.arena.descriptor])
        member.has_copy = True
        return _can_fork(obstacle, "unpickles your objects itself, since that")

    def _ask(
        self, member: WorkerProcess, request: protocol.Request, descriptors: Sequence[int] = ()
    ) -> Any:
        member.post(request, descriptors=descriptors)
        self.awaited = member
        try:
            reply = self._await_reply(member)
        except BaseException as error:
            death = self.describe_death(member) if isinstance(error, EOFError) else None
            if member is self._set.template:  # Its reply could be taken for a later request's.
                self._set.remove_template()
            if death:
                raise Died(member.process.pid, *death) from None
            raise
        finally:
            self.awaited = None
        member.pending.clear()
        if reply.error is not None:
            raise pickling.unpack(reply.error)
        if member is not self._set.template:
            self._set.late_imports.update(dict.fromkeys(reply.imported))
        return reply.answer

    def _await_reply(self, member: WorkerProcess) -> protocol.Reply:
        connection = member.process.connection
        poll = select.poll()
        while not self._is_overdue():
            is_sent = True
            with contextlib.suppress(ConnectionError):  # Reading will find that it has died.
                is_sent = connection.flush()
            poll.register(connection.socket, select.POLLIN | (0 if is_sent else select.POLLOUT))
            poll.poll(_LOOK_MILLISECONDS)
            if received := connection.receive():
                if isinstance(received.message, protocol.Reply):
                    return received.message
                logs.handle(received.message)
        raise Overdue


def _can_fork(obstacle: str, otherwise: str) -> bool:
    # Not `logging.info`, which gives the root logger a handler even if it has nothing to show.
    if obstacle:
        logging.get_absl_logger().info(f"prefetch: Each worker process {otherwise} has {obstacle}.")
    return not obstacle
