"""The arguments of `DataLoader`, checked, and what follows from them."""

import copy
import types
from collections.abc import Iterable, Mapping
from typing import Any

from prefetch import _checks
from prefetch._batch.batcher import Batcher
from prefetch._batch.collate import varying_fields
from prefetch._datasets.dataset import ArrayDataset
from prefetch._datasets.subsets import innermost, reads_as
from prefetch._devices.hosts import Hosts
from prefetch._interop import pytorch
from prefetch._interop.iterating import check_indexable
from prefetch._loader.work import Unbatched, WorkerInit
from prefetch._processes.availability import choose_workers
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._state.default_seeds import Seed

_OTHER_ORDERS = ("sampler", "batch_sampler", "weights")
# The packages whose own classes, when indexed, only look up data.
_DATA_PACKAGES = {"builtins", "array", "collections", "numpy", "scipy", "jax", "jaxlib"}
_DATA_PACKAGES |= {"pyarrow", "h5py", "zarr"}


class Arguments(types.SimpleNamespace):
    """Those of `DataLoader.__init__`, as they were given."""

    def replace(self, **changes: object) -> "Arguments":
        return Arguments(**{**vars(self), **changes})


class Config:
    """Checks the arguments as it is made.

    Attributes:
        size: How many examples make a global batch: 1 if there are no batches.
        orders: The names of those arguments that set the order which were given.
        is_indexed: Whether the dataset is read by index, and not iterated.
        is_data: Whether indexing it runs none of the user's code.
        reads_copies: Whether each worker process iterates over a copy of its own.
        is_read_once: Whether it is iterated, once, in this process.
    """

    def __init__(self, given: Arguments, earlier_seed: Seed | None = None) -> None:
        for name in ("transform", "worker_recv_fn", "worker_init_fn"):
            _checks.function(name, getattr(given, name), optional=True)
        self.shuffles_datapipe = False
        if given.shuffle is not None and pytorch.is_datapipe(given.dataset):
            self.shuffles_datapipe = bool(given.shuffle)
            datapipe = pytorch.with_shuffle(given.dataset, self.shuffles_datapipe)
            given = given.replace(dataset=datapipe, shuffle=None)
        self.given = given
        self.dataset = given.dataset
        self.size = _checks.optional_integer("batch_size", given.batch_size, 1) or 1
        self.max_errors = _checks.integer("max_errors", given.max_errors)
        factor = 2 if given.prefetch_factor is None else given.prefetch_factor
        self.prefetch_factor = _checks.integer("prefetch_factor", factor, 1)
        self.timeout = _checks.timeout(given.timeout or None)
        self.hosts = Hosts(0, 1) if given.hosts is None else given.hosts
        _checks.optional_flag("relay_epoch", given.relay_epoch)
        self.relay = EpochRelay(given.relay_epoch)
        self.batcher = Batcher(given.collate_fn, given.drop_last, given.pad_last, given.mask_key)
        self.orders = ["shuffle"] * bool(given.shuffle)
        self.orders += [name for name in _OTHER_ORDERS if getattr(given, name) is not None]
        self.is_sampled = given.sampler is not None or given.batch_sampler is not None
        self.is_indexed = _is_indexed(self.dataset, self.is_sampled)
        self.is_data = self.is_indexed and all(map(_is_data, innermost(self.dataset)))
        self.worker_init = WorkerInit(
            given.worker_init_fn, given.worker_init_args, given.worker_init_kwargs
        )
        self._choose_workers()
        self._check_worker_init("worker_init_args", "tuple", list | tuple)
        self._check_worker_init("worker_init_kwargs", "dict", Mapping)
        self._check_order()
        self._check_hosts()
        if given.batch_size is None:
            self.batcher = Batcher(Unbatched(given.collate_fn), False, False)
        self.is_random = bool(given.shuffle) or given.weights is not None
        self.seed = _seed_of(given, earlier_seed)
        if given.hosts is not None:
            self.seed.share()
        elif self.is_random or self.shuffles_datapipe or given.transform is not None:
            self.seed.number(given.generator)

    def _choose_workers(self) -> None:
        given = self.given
        processes = given.processes if given.multiprocessing_context is None else True
        if given.executor is not None:
            if processes is False:
                raise ValueError("An executor uses other processes. Leave processes=False out.")
            processes = False  # An iterable dataset is read here: no task can choose its worker.
        self.is_default = processes is None
        if self.is_default:
            has_hooks = given.transform is not None or given.worker_init_fn is not None
            has_collator = not self.batcher.fresh
            processes = self.is_indexed and (has_hooks or has_collator or not self.is_data)
        persistent = bool(given.persistent_workers)
        self.workers = choose_workers(
            "num_workers", given.num_workers, processes, persistent, self.is_default, given.executor
        )
        self.reads_copies = processes and pytorch.expects_copies(self.dataset)
        self.is_read_once = not (self.is_indexed or self.reads_copies)
        if self.timeout and not self.workers.count:
            raise ValueError("A timeout needs a thread to wait for. Pass num_workers=1 or more.")
        if self.reads_copies and self.workers.is_auto:
            raise ValueError(
                "Each process reads its own copy of an iterable dataset, so the order depends on "
                'their number. Pass a number for num_workers, not "auto".'
            )

    def _check_worker_init(self, name: str, entry: str, kind: Any) -> None:
        entries, count = getattr(self.given, name), self.workers.count
        if entries is None:
            return
        if self.given.worker_init_fn is None:
            raise ValueError(f"{name} has no effect without a worker_init_fn.")
        if self.workers.is_auto:
            raise ValueError(f'{name} needs a fixed number of workers. Pass that, not "auto".')
        if count and (len(entries) != count or not all(isinstance(x, kind) for x in entries)):
            raise ValueError(
                f"{name} needs one {entry} for each of the {count} workers, but is {entries!r:.80}."
            )

    def _check_order(self) -> None:
        given, orders = self.given, self.orders
        if orders and not self.is_indexed:
            raise ValueError(
                f"{orders[0]} needs a dataset with __len__ and __getitem__. To shuffle an iterable "
                "one, use Pipeline(dataset).shuffle(buffer_size).batch(size)."
            )
        if len(orders) > 1:
            raise ValueError(f"{' and '.join(orders)} each set the order. Pass only one.")
        if "batch_sampler" in orders and given.batch_size != 1:
            raise ValueError("batch_sampler sets the size of each batch. Leave batch_size out.")
        if (given.batch_size is None or "batch_sampler" in orders) and (
            given.drop_last or given.pad_last
        ):
            raise ValueError(
                "drop_last and pad_last need a batch_size, and no batch_sampler. "
                "To pad a batch_sampler's batches, add .pad_and_mask(size)."
            )
        if given.num_samples is not None and given.weights is None:
            raise ValueError("num_samples has no effect without weights. Pass both, or use take.")

    def _check_hosts(self) -> None:
        """JAX checks nothing across hosts, so whatever could differ between them is an error."""
        hosts, orders, size, batcher = self.hosts, self.orders, self.given.batch_size, self.batcher
        if not isinstance(hosts, Hosts):
            raise TypeError(f"hosts must be a prefetch.Hosts, not {hosts!r}.")
        if hosts.count == 1:
            return
        if not self.is_indexed:
            fault = (
                "an iterable dataset cannot be split into batches. Use Pipeline(dataset)"
                ".for_host(hosts), and end with sync_hosts()"
            )
        elif orders not in ([], ["shuffle"], ["weights"]):
            fault = f"a {orders[0]} could give each another order. Use shuffle=True or weights="
        elif size is None:
            fault = "batch_size=None has no batch to share. Use .for_host(hosts) in place of hosts"
        elif size % hosts.count:
            fault = f"batch_size={size} cannot be shared equally. Use a multiple of {hosts.count}"
        elif self.max_errors and not batcher.pad_last:
            fault = "max_errors would shorten one host's batch. Pass pad_last=True, to mask it"
        elif fields := varying_fields(batcher.collate_fn):
            fault = f"{fields[0]!r} could differ in shape. Give its Pad or Concat exactly one size"
        else:
            return
        raise ValueError(f"With {hosts.count} hosts, {fault}.")


def _seed_of(given: Arguments, earlier: Seed | None) -> Seed:
    """`earlier` is the loader's seed before an assignment or a copy. It lasts if it still fits."""
    seed = 0 if given.seed is None else _checks.seed(given.seed)
    if given.generator is not None:
        seed = _initial_seed(given)
    is_default = given.seed is None
    if earlier is not None and (earlier.base, earlier.is_default) == (seed, is_default):
        return copy.copy(earlier)
    return Seed(seed, is_default=is_default)


def _initial_seed(given: Arguments) -> int:
    if not callable(getattr(given.generator, "initial_seed", None)):
        raise TypeError(
            f"generator must be a torch.Generator, not {type(given.generator).__name__}. "
            "Without torch, pass seed=n."
        )
    if given.seed:
        raise ValueError("seed and generator each set the seed. Pass only one.")
    return int(given.generator.initial_seed())


def _is_indexed(dataset: object, sampled: bool) -> bool:
    has_records = hasattr(dataset, "__getitem__") and (sampled or hasattr(dataset, "__len__"))
    if has_records and not pytorch.is_iterable_dataset(dataset):
        check_indexable(dataset)
        return True
    if not isinstance(dataset, Iterable) and not callable(dataset):
        raise TypeError(
            f"A dataset needs __len__ and __getitem__, or __iter__, which "
            f"{type(dataset).__name__} lacks."
        )
    return False


def _is_data(dataset: object) -> bool:
    kind = type(dataset)
    # A class of the user's says that it is from `builtins` if `exec` has made it.
    is_in_c = type(getattr(kind, "__getitem__", None)) is not types.FunctionType
    package = kind.__module__.partition(".")[0]
    is_theirs = package in _DATA_PACKAGES and (is_in_c or package != "builtins")
    if is_theirs or pytorch.is_tensor(dataset):
        return True
    return reads_as(dataset, ArrayDataset) or reads_as(dataset, pytorch.data_class("TensorDataset"))
