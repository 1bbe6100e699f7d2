"""The arguments of `DataLoader`, and which of them go together."""

import copy
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from prefetch import _checks
from prefetch._batch.batcher import Batcher
from prefetch._batch.collate import varying_fields
from prefetch._datasets.dataset import ArrayDataset
from prefetch._datasets.orders import innermost
from prefetch._datasets.subsets import reads_as
from prefetch._devices.hosts import Hosts
from prefetch._interop import pytorch
from prefetch._interop.iterating import check_indexable
from prefetch._state.default_seeds import Seed

Args = Sequence[Sequence[Any]] | None
Kwargs = Sequence[Mapping[str, Any]] | None

# The packages whose own classes, when indexed, only look up data.
_DATA_PACKAGES = frozenset(
    [
        "builtins",
        "array",
        "collections",
        "numpy",
        "jax",
        "jaxlib",
        "pyarrow",
        "scipy",
        "h5py",
        "zarr",
    ]
)


class Arguments(types.SimpleNamespace):
    """Those of `DataLoader.__init__`, as they were given."""

    def replace(self, **changes: object) -> "Arguments":
        return Arguments(**{**vars(self), **changes})


def seed_of(given: Arguments, earlier: Seed | None) -> Seed:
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


def is_map_style(dataset: object, sampled: bool) -> bool:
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


def only_holds_data(dataset: object) -> bool:
    """Whether it is arrays, tables or lists, so that reading it runs none of the user's code."""

    def is_data(part: object) -> bool:
        if type(part).__module__.partition(".")[0] in _DATA_PACKAGES or pytorch.is_tensor(part):
            return True
        return reads_as(part, ArrayDataset) or reads_as(part, pytorch.data_class("TensorDataset"))

    return all(map(is_data, innermost(dataset)))


def check_order(orders: list[str], indexed: bool, size: int | None, batcher: Batcher) -> None:
    """`orders` names those of the arguments that set the order which were given."""
    if orders and not indexed:
        raise ValueError(
            f"{orders[0]} needs a dataset with __len__ and __getitem__. To shuffle an iterable "
            "one, use Pipeline(dataset).shuffle(buffer_size).batch(size)."
        )
    if len(orders) > 1:
        raise ValueError(f"{' and '.join(orders)} each set the order. Pass only one.")
    if "batch_sampler" in orders and size != 1:
        raise ValueError("batch_sampler sets the size of each batch. Leave batch_size out.")
    if (size is None or "batch_sampler" in orders) and (batcher.drop_last or batcher.pad_last):
        raise ValueError(
            "drop_last and pad_last need a batch_size, and no batch_sampler. "
            "To pad a batch_sampler's batches, add .pad_and_mask(size)."
        )


def check_hosts(
    hosts: Hosts,
    orders: list[str],
    indexed: bool,
    size: int | None,
    batcher: Batcher,
    max_errors: int,
) -> None:
    """JAX checks nothing across hosts, so whatever could differ between them is refused."""
    if not indexed:
        fault = (
            "an iterable dataset cannot be split into batches. Use Pipeline(dataset)"
            ".for_host(hosts), and end with sync_hosts()"
        )
    elif orders not in ([], ["shuffle"], ["weights"]):
        fault = f"a {orders[0]} could give each another order. Use shuffle=True or weights="
    elif size is None:
        fault = "batch_size=None has no batch to share. Leave hosts out, and add .for_host(hosts)"
    elif size % hosts.count:
        fault = f"batch_size={size} cannot be shared equally. Use a multiple of {hosts.count}"
    elif max_errors and not batcher.pad_last:
        fault = "max_errors would shorten one host's batch. Pass pad_last=True, to mask the row"
    elif fields := varying_fields(batcher.collate_fn):
        fault = f"the shape of {fields[0]!r} could differ. Give its Pad or Concat exactly one size"
    else:
        return
    raise ValueError(f"With {hosts.count} hosts, {fault}.")


class WorkerStart:
    """What each worker calls first, with its id."""

    def __init__(self, fn: Callable[..., object], args: Args, kwargs: Kwargs) -> None:
        self.worker_init_fn = fn
        self.worker_init_args = args
        self.worker_init_kwargs = kwargs

    def __call__(self, number: int, first: int = 0) -> None:
        worker = first + number
        args = self.worker_init_args[worker] if self.worker_init_args else ()
        kwargs = self.worker_init_kwargs[worker] if self.worker_init_kwargs else {}
        self.worker_init_fn(worker, *args, **kwargs)


def check_worker_init(fn: object, args: Args, kwargs: Kwargs, workers: int | None) -> None:
    """`workers` is None for "auto"."""
    _checks.function("worker_init_fn", fn, optional=True)
    _check_entries("worker_init_args", args, "tuple", list | tuple, fn, workers)
    _check_entries("worker_init_kwargs", kwargs, "dict", Mapping, fn, workers)


def _check_entries(
    name: str, entries: Sequence[Any] | None, entry: str, kind: Any, fn: object, workers: int | None
) -> None:
    if entries is None:
        return
    if fn is None:
        raise ValueError(f"{name} has no effect without a worker_init_fn.")
    if workers is None:
        raise ValueError(f'{name} needs a fixed number of workers, not "auto". Pass that number.')
    if workers and (len(entries) != workers or not all(isinstance(e, kind) for e in entries)):
        raise ValueError(
            f"{name} needs one {entry} for each of the {workers} workers, but is {entries!r:.80}."
        )
