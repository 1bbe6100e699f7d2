"""A worker process's copy of the work, from its unpickling to its end."""

import contextlib
import gc
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from prefetch._interop import pytorch
from prefetch._memory.shared_files import map_file
from prefetch._processes.wire import modules, pickling, protocol, rngs, settings
from prefetch._processes.wire.shipping import Shipment
from prefetch._processes.worker.seeding import OwnedRng, Seeder
from prefetch._state import draws
from prefetch._workers.tasks import Unsendable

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
        seed = draws.make_key(request.key) % 2**31 + request.worker
        low_bits = draws.make_key(request.key, request.worker) % 2**32
        self._seeder(seed << 32 | low_bits, globals_only=True)
        if self.work.dataset is not None:
            pytorch.seed_datapipe(self.work.dataset, draws.make_key("datapipe", request.key))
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
