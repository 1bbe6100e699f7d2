"""A worker process's copy of the work, from its unpickling to its end."""

import contextlib
import gc
import io
import sys
from collections.abc import Iterator
from typing import Any

from prefetch._interop import datapipes
from prefetch._processes import imports, pickling, protocol, shipping
from prefetch._processes.seeds import Generators
from prefetch._processes.surroundings import Surroundings
from prefetch._state import draws


class WorkCopy:
    """One for the life of the process.

    Attributes:
        work: None while there is no copy.
        generators: The random generators that came with it.
    """

    def __init__(self, surroundings: Surroundings) -> None:
        self.work: Any = None
        self.generators: list[Any] = []
        self._surroundings = surroundings
        self._global_generators = Generators()
        self._has_started = False

    def begin(self, request: protocol.Begin, descriptors: list[int]) -> None:
        self._surroundings.enter(request.context)
        if request.shipment is not None:
            self.end(keeps_copy=False)
            imports.import_all(request.shipment.modules)
            with no_collection():
                self.load(request.shipment, descriptors[0])
        if request.dataset_epoch is not None:
            self.work.catch_up(request.dataset_epoch)
        self._seed_and_identify(request)
        if self._has_started:
            return
        self._has_started = True
        datapipes.shard(self.work.dataset, request.workers, request.worker)
        self.work.start(request.worker)

    def load(self, shipment: shipping.Shipment, descriptor: int) -> None:
        arena = shipping.map_privately(descriptor)
        try:
            self.work, self.generators = shipping.unpack_shipment(shipment, arena)
        except ImportError as error:
            error.add_note(
                "A worker process imports your modules by name. Put this one on sys.path, or "
                "pass it to cloudpickle.register_pickle_by_value."
            )
            raise
        except getattr(sys.modules.get("multiprocessing"), "AuthenticationError", ()) as error:
            error.add_note(
                "The proxy of a Manager that has an authkey of its own cannot be sent to a worker "
                "process. Connect to the Manager in the worker, on first use or in worker_init_fn."
            )
            raise
        self._surroundings.apply(after_imports=True)
        pickling.name_script_classes()
        self._global_generators.spare_none()
        self.work.use_seeder(self._global_generators)
        self._has_started = False

    def end(self, keeps_copy: bool) -> None:
        if self.work is None:
            return
        self.work.end()
        if not keeps_copy:
            _flush_files()
            self.work = None
            self._surroundings.identify(None)
            gc.collect()  # A cycle would keep its caches, and its files open.

    def _seed_and_identify(self, request: protocol.Begin) -> None:
        # As in torch, the workers' seeds are consecutive. These also suit `np.random.seed`.
        seed = draws.make_key(request.key) % 2**31 + request.worker
        self._global_generators(seed << 32 | draws.make_key(request.key, request.worker) % 2**32)
        if self.work.dataset is not None:
            datapipes.seed(self.work.dataset, draws.make_key("datapipe", request.key))
            identity = {"id": request.worker, "num_workers": request.workers, "seed": seed}
            self._surroundings.identify({**identity, "dataset": self.work.dataset})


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
