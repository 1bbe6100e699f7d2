"""The requests that a worker process serves, one at a time and in order, and its reply."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prefetch._memory.shared_files import aligned
from prefetch._processes.logs import Loggers
from prefetch._processes.pickling import Packet
from prefetch._processes.shipping import Shipment

# An example's array goes to its row of the batch's buffer from this size on.
LEAST_ROW = 2**12
# A batch's array stays in shared memory from this size on. Smaller ones are copied, so that whoever
# keeps a batch's labels does not keep its images.
LEAST_SHARED = 2**15


class Context(NamedTuple):
    """What a forked worker would have inherited, as far as it can be carried.

    Attributes:
        authkey: What a `multiprocessing.Manager` asks of its proxies. It is a secret, so it goes
            only through the socket.
    """

    directory: str
    path: list[str]
    environment: dict[str, str]
    jax_settings: dict[str, Any]
    torch_settings: dict[str, Any]
    authkey: bytes
    loggers: Loggers
    flags: dict[str, Packet | str]


class Import(NamedTuple):
    """Has a new template import a module while the work is still being pickled. It has no reply."""

    context: Context
    module: str


class Prepare(NamedTuple):
    """Has the template import what a pass will need."""

    context: Context
    shipped: Sequence[str]
    seen_in_workers: Sequence[str]


class Load(NamedTuple):
    """Unpickles the copy that workers are then forked with. The arena comes along."""

    shipment: Shipment


class Fork(NamedTuple):
    """The new process's descriptors come along."""


class AwaitExit(NamedTuple):
    """Asks the template how a process that descends from it has ended."""

    pid: int


class Begin(NamedTuple):
    """Starts a pass. With a shipment, whose arena comes along, it starts on a new copy."""

    shipment: Shipment | None
    context: Context
    worker: int
    workers: int
    key: tuple[Any, ...]
    dataset_epoch: object


class End(NamedTuple):
    """Ends a pass. It has no reply. A forked worker that does not keep its copy exits."""

    keeps_copy: bool


class Notify(NamedTuple):
    message: Packet


class Whole(NamedTuple):
    """A task. `crashes` has the errors of the parts that have ended other workers."""

    data: Packet
    parts: int
    crashes: Mapping[int, BaseException]


class RunTasks(NamedTuple):
    tasks: Sequence[Whole]


class RowLayout(NamedTuple):
    """Room for `length` examples whose large arrays have these sizes, one array after another."""

    sizes: tuple[int, ...]
    length: int

    def end(self) -> int:
        return sum(aligned(size * self.length) for size in self.sizes)


class RunShare(NamedTuple):
    """Some parts of a task that several workers share."""

    data: Packet
    parts: range
    rows: RowLayout


class Join(NamedTuple):
    """Finishes a shared task, from the results of all its parts."""

    data: Packet
    results: Sequence[Packet]
    rows: RowLayout


ForTemplate = Import | Prepare | Load | Fork | AwaitExit
Request = ForTemplate | Begin | End | Notify | RunTasks | RunShare | Join
Unanswered = Import | End


class Envelope(NamedTuple):
    """A request, with the shared buffer that it may write to.

    A buffer's descriptor comes with its first use. `retired` lists those that will have no more.
    """

    number: int
    request: Request
    buffer: int | None
    retired: Sequence[int]


class Reply(NamedTuple):
    """A packet for each task or part, or else the error that stopped the request.

    Attributes:
        packets: None if the request was cancelled or failed.
        error: What it raised, if it failed.
        seconds: How long it took,
        cpu: and how much of that on a core.
        needed: The size of a buffer that would have held all its large arrays.
        sizes: Those of the large arrays in its first part's result.
        answer: What keeps the process from being forked, the new pid, the exit code or, for
            `Begin`, the global generators whose seed from `worker_init_fn` will not last.
        imported: The installed modules that are new in this process.
        draws: How records have moved the generators that the work owns.
    """

    packets: Sequence[Packet] | None = ()
    error: Packet | None = None
    seconds: float = 0.0
    cpu: float = 0.0
    needed: int = 0
    sizes: tuple[int, ...] = ()
    answer: Any = None
    imported: Sequence[str] = ()
    draws: Sequence[tuple[bytes, str]] = ()
