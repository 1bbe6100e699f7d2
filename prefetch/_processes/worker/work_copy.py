"""A worker process's copy of the work, from its unpickling to its end."""

import contextlib
import gc
import io
import sys
from collections.abc import Iterator
from typing import Any

from prefetch._interop import datapipes
from prefetch._processes.wire import imports, pickling, protocol, seeds, settings, shipping
from prefetch._state import draws
from prefetch._workers.tasks import Unsendable


class WorkCopy:
    """One for the life of the process.

    Attributes:
        work: None while there is no copy.
        has_made_an_rng: Whether unpickling it has, other than by copying one.
    """

    def __init__(self, mirror: settings.Mirror) -> None:
        self.work: Any = None
        self.has_made_an_rng = False
        self._mirror = mirror
        self._seeder = seeds.Seeder()
        self._has_started = False

    def begin(self, request: protocol.Begin, descriptors: list[int]) -> None:
        self._mirror.enter(request.context)
        if request.shipment is not None:
            self.end(keeps_copy=False)
            imports.import_all(request.shipment.modules)
            with no_collection():
                self.load(request.shipment, descriptors[0])
        with self._seeder.setting_up():
            if request.dataset_epoch is not None:
                self.work.catch_up(request.dataset_epoch)
            self._seed_and_identify(request)
            if not self._has_started:
                self._has_started = True
                datapipes.shard(self.work.dataset, request.workers, request.worker)
                self.work.start(request.worker)

    def load(self, shipment: shipping.Shipment, descriptor: int) -> list[Any]:
        """Returns the objects that it has made."""
        self.work, sent = unpickle(shipment, shipping.map_privately(descriptor))
        new = [each for each in gc.get_objects() if type(each) is not tuple]
        made = seeds.owned_rngs(new)
        self.has_made_an_rng = not set(map(id, made)) <= set(map(id, sent))
        in_modules = seeds.rngs_of_program() + seeds.rngs_of_libraries(shipment.modules)
        self._seeder.start_copy(sent + made + in_modules)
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
            self._mirror.identify(None)
            gc.collect()  # A cycle would keep its caches, and its files open.

    def _seed_and_identify(self, request: protocol.Begin) -> None:
        # As in torch, the workers' seeds are consecutive. These also suit `np.random.seed`.
        seed = draws.make_key(request.key) % 2**31 + request.worker
        self._seeder.seed_globals(seed << 32 | draws.make_key(request.key, request.worker) % 2**32)
        if self.work.dataset is not None:
            datapipes.seed(self.work.dataset, draws.make_key("datapipe", request.key))
            identity = {"id": request.worker, "num_workers": request.workers, "seed": seed}
            self._mirror.identify({**identity, "dataset": self.work.dataset})


def unpickle(shipment: shipping.Shipment, arena: pickling.Bytes) -> tuple[Any, list[Any]]:
    """The work, and the RNGs in it."""
    try:
        return shipping.unpack_shipment(shipment, arena)
    except Exception as error:
        if shipment.strict:
            cause = f"{type(error).__name__}: {error}".rstrip(".")
            raise Unsendable(
                f"A worker process cannot unpickle your objects ({cause}).", ""
            ) from error
        if isinstance(error, ModuleNotFoundError):
            error.add_note(
                "A worker process imports your modules by name. Put this one on sys.path, or "
                "pass it to cloudpickle.register_pickle_by_value."
            )
        if isinstance(
            error, getattr(sys.modules.get("multiprocessing"), "AuthenticationError", ())
        ):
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
