"""A worker's copy of the work: unpickles it, runs tasks on it, and ends it."""

import contextlib
import gc
import io
import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from prefetch._interop import pytorch
from prefetch._memory.memory import Memory
from prefetch._memory.shared_files import aligned, map_file
from prefetch._processes.wire import blame, modules, pickling, protocol, rngs, settings
from prefetch._processes.wire.pickling import Bytes, Extent, Packer, Packet
from prefetch._processes.wire.protocol import COLLATING, LEAST_SHARED, Reply, Status
from prefetch._processes.wire.shipping import Shipment
from prefetch._processes.worker.seeding import OwnedRng, Seeder
from prefetch._state import randomness
from prefetch._workers.tasks import Failure, Unsendable, Work

# Each costs every record a look or a seed. A dataset with more has one for each record or file.
_MOST_RNGS = 128


class WorkCopy:
    """A worker process of ours has one, which it loads again for each pass.

    Attributes:
        work: None while there is no copy.
        rngs: Those that it owns.
        has_made_an_rng: Whether unpickling it has, other than by copying one.
    """

    def __init__(self, mirror: settings.Mirror, seeder: Seeder) -> None:
        self.work: Any = None
        self.rngs: list[OwnedRng] = []
        self.has_made_an_rng = False
        self._mirror = mirror
        self._seeder = seeder
        self._has_started = False

    def begin(self, request: protocol.Begin, descriptors: Sequence[int] = ()) -> None:
        self._mirror.enter(request.settings)
        if request.shipment is not None:
            self.end(keeps_copy=False)
            modules.import_all(request.shipment.modules)
            with no_collection():
                self.load(request.shipment, descriptors[0])
        before = [rng.position() for rng in self.rngs]
        if request.dataset_epoch is not None:
            self.work.catch_up(request.dataset_epoch)
        self._seed_and_identify(request)
        if not self._has_started:
            self._has_started = True
            pytorch.shard_datapipe(self.work.dataset, request.workers, request.worker)
            self.work.start(request.worker)
        for rng, position in zip(self.rngs, before):
            if rng.position() != position:  # As in `set_epoch`, which gives it a new first state.
                rng.restart()

    def load(self, shipment: Shipment, arena: int | None) -> list[Any]:
        """Call it under `no_collection`. Returns the objects that it may have made."""
        # An executor's worker has no arena, and has frozen none of its old objects.
        generation = 0 if arena is None else None
        earlier = rngs.among(gc.get_objects(generation))
        self.work, sent = _unpickle(shipment, arena)
        new = [each for each in gc.get_objects(generation) if type(each) is not tuple]
        known = set(map(id, earlier + sent))
        made = [rng for rng in rngs.among(new) if id(rng) not in known]
        self.has_made_an_rng = bool(made)
        in_modules = rngs.of_program() + rngs.of_libraries(shipment.modules)
        self.rngs = list(map(OwnedRng, rngs.among(sent + made + in_modules)[:_MOST_RNGS]))
        self._seeder.switch_to(self.rngs)
        self._mirror.apply(after_imports=True)
        pickling.name_script_classes()
        self.work.use_seeder(self._seeder)
        self._has_started = False
        return new

    def end(self, keeps_copy: bool) -> None:
        if self.work is None:
            return
        self.work.end()
        if not keeps_copy:
            _flush_files()
            self.work = None
            self.rngs = []
            self._seeder.switch_to(self.rngs)
            self._mirror.identify(None)
            gc.collect()  # A cycle would keep its caches, and its files open.

    def _seed_and_identify(self, request: protocol.Begin) -> None:
        # As in torch, the workers' seeds are consecutive. These also suit `np.random.seed`.
        seed = randomness.make_key(request.key) % 2**31 + request.worker
        low_bits = randomness.make_key(request.key, request.worker) % 2**32
        self._seeder(seed << 32 | low_bits, globals_only=True)
        if self.work.dataset is not None:
            pytorch.seed_datapipe(self.work.dataset, randomness.make_key("datapipe", request.key))
            identity = {"id": request.worker, "num_workers": request.workers, "seed": seed}
            self._mirror.identify({**identity, "dataset": self.work.dataset})


def _unpickle(shipment: Shipment, arena: int | None) -> Any:
    """The work, and the RNGs in it."""
    shared = None if arena is None else np.frombuffer(map_file(arena, private=True), np.uint8)
    try:
        return pickling.unpack(shipment.packet, shared)
    except Exception as error:
        if shipment.strict:
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            problem = f"A worker process cannot unpickle your objects ({cause})."
            raise Unsendable(problem, "") from error
        if isinstance(error, ModuleNotFoundError):
            error.add_note(
                "A worker process imports your modules by name. Put this one on sys.path, or "
                "pass it to cloudpickle.register_pickle_by_value."
            )
        if type(error).__name__ == "AuthenticationError":
            error.add_note(
                "The proxy of a Manager that has an authkey of its own cannot be sent to a worker "
                "process. Connect to the Manager in the worker, on first use or in worker_init_fn."
            )
        raise


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """It would walk a large dataset many times over, and find nothing."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _flush_files() -> None:
    """Those that this worker has opened. A collection may close one with its buffer unwritten."""
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with contextlib.suppress(Exception):
                each.flush()


class Cancelled(BaseException):
    """The parent wants no more of this pass."""


def run_tasks(
    work: Work, tasks: Sequence[Packet], buffer: Bytes | None, status: memoryview
) -> Reply:
    """Keeps `status` up to date, so that the parent can tell which record a crash was on."""
    began, cpu = time.perf_counter(), time.process_time()
    memory = ResultMemory(buffer)
    packets = []
    for position, packet in enumerate(tasks):
        if status[Status.CANCELLED]:
            raise Cancelled
        status[Status.TASK] = position
        result = _run(work, packet, memory, status)
        status[Status.PART] = COLLATING
        try:
            packets.append(memory.pack(result))
        except Exception as error:
            problem, _ = blame.unsendable(result, "result", error).args
            advice = "Return arrays and plain values, or pass processes=False."
            packets.append(memory.pack(Failure(TypeError(f"{problem} {advice}"))))
    return Reply(
        packets, None, time.perf_counter() - began, time.process_time() - cpu, memory.needed
    )


def _run(work: Work, packet: Packet, memory: Memory, status: memoryview) -> object:
    status[Status.PART] = COLLATING
    try:
        task = pickling.unpack(packet)
    except Exception as error:
        error.add_note("Raised in unpickling an item in a worker process.")
        return Failure(error)
    status[Status.PART] = 0
    try:
        return work.run(task, memory, partial(_progress, status))
    except Cancelled:
        raise
    except BaseException as error:
        return Failure(error)


def _progress(status: memoryview, count: int) -> Iterator[int]:
    for part in range(count):
        if status[Status.CANCELLED]:
            raise Cancelled
        status[Status.PART] = part
        yield part
    status[Status.PART] = COLLATING


class ResultMemory(Memory):
    """Hands out the shared buffer of a request. What does not fit goes through the socket.

    Attributes:
        needed: How far it has got, or would have in a buffer that was large enough.
    """

    feeds_device = True

    def __init__(self, buffer: Bytes | None) -> None:
        self._buffer = np.empty(0, np.uint8) if buffer is None else buffer
        self._address = self._buffer.ctypes.data
        self.needed = 0
        self._overflow: set[int] = set()  # The addresses of arrays that are counted in `needed`.

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray[Any, Any]:
        size = math.prod(shape) * dtype.itemsize
        if size < LEAST_SHARED or dtype.hasobject:
            return np.empty(shape, dtype)
        if span := self._take(size):
            return np.ndarray(shape, dtype, self._buffer, span.offset)
        array = np.empty(shape, dtype)
        self._overflow.add(array.ctypes.data)
        return array

    def pack(self, value: object) -> Packet:
        packet = Packer(LEAST_SHARED).pack(value)
        return packet._replace(blobs=[self._place(blob) for blob in packet.blobs])

    def _place(self, blob: Any) -> Bytes | Extent:
        address = blob.ctypes.data
        if 0 <= address - self._address < len(self._buffer):
            return Extent(address - self._address, len(blob))
        if address in self._overflow:
            self._overflow.remove(address)
            return blob  # type: ignore[no-any-return]
        if span := self._take(len(blob)):
            self._buffer[span.offset : span.offset + span.size] = blob
            return span
        return blob.copy()  # type: ignore[no-any-return]

    def _take(self, size: int) -> Extent | None:
        offset = aligned(self.needed)
        self.needed = offset + size
        return Extent(offset, size) if self.needed <= len(self._buffer) else None
