"""`DataLoader`: torch's interface, as a composition of stages."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from prefetch import _checks
from prefetch._batch.collate import varying_fields
from prefetch._devices.hosts import Hosts
from prefetch._pipeline import Pipeline
from prefetch._runtime.epochs import Epochs
from prefetch._stages import flow, order, records, worker_start
from prefetch._stages.batching import Batcher


class DataLoader(Pipeline[Any]):
    """A `Pipeline` of batches from a dataset, with torch's arguments and threads for workers.

    Examples:
        >>> dataset = [{"x": [i, i]} for i in range(3)]
        >>> for batch in prefetch.DataLoader(dataset, batch_size=2, num_workers=2, pad_last=True):
        ...     print(batch["x"].tolist(), batch["mask"])
        [[0, 0], [1, 1]] [1. 1.]
        [[2, 2], [2, 2]] [1. 0.]

    The batches are the same for every `num_workers`.

    Args:
        dataset: Has `__len__` and `__getitem__` (`__getitems__` is used where present), or is
            iterable. It need not be picklable, and may call JAX.
        batch_size: Examples in a batch, over all `hosts`. None gives single examples.
        shuffle: Whether to read in a new random order each epoch.
        sampler: An iterable of indices, in place of `shuffle`.
        batch_sampler: An iterable of lists of indices, in place of `batch_size` too.
        num_workers: Threads that read and collate, up to 1,024. With 0, the caller does.
        collate_fn: Takes a list of examples; `Collate()` by default. Any torch tensors that it
            returns become NumPy arrays.
        pin_memory: Has no effect: JAX stages its own transfers.
        drop_last: Whether to leave out a short last batch.
        timeout: Seconds to wait for a batch before raising `TimeoutError`; 0 for no limit.
        worker_init_fn: Called on each worker as each epoch starts, with the worker's id and its
            entries of `worker_init_args` and `worker_init_kwargs`.
        seed: Sets the order and `transform`'s draws, with the epoch.
        pad_last: Whether to fill a short last batch with copies of its last example, and to give
            every batch a mask, in the form of `pad_and_mask`.
        mask_key: As in `pad_and_mask`.
        transform: `transform(example, rng)`, where the generator depends on seed, epoch and index
            alone.
        hosts: This host's share of every batch. Settings that could give hosts different shapes
            or steps are refused.
        max_errors: How many bad records to skip, log and count per epoch. Each leaves a shorter
            batch or, with `pad_last`, a masked row.
        prefetch_factor: Batches to read ahead, for each worker.
        persistent_workers: Has no effect: a thread starts in well under a millisecond.
        worker_init_args: A tuple for each worker.
        worker_init_kwargs: A dict for each worker.
        worker_recv_fn: What `send_to_worker` calls.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = False,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[..., Any] | None = None,
        *,
        seed: int = 0,
        pad_last: bool = False,
        mask_key: Hashable = None,
        transform: Callable[[Any, np.random.Generator], Any] | None = None,
        hosts: Hosts | None = None,
        max_errors: int = 0,
        prefetch_factor: int | None = 2,
        persistent_workers: bool = False,
        worker_init_args: Sequence[Sequence[Any]] | None = None,
        worker_init_kwargs: Sequence[Mapping[str, Any]] | None = None,
        worker_recv_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        _checks.function("transform", transform, optional=True)
        _checks.function("worker_recv_fn", worker_recv_fn, optional=True)
        workers = _checks.workers("num_workers", num_workers)
        factor = 2 if prefetch_factor is None else prefetch_factor
        ahead = workers * _checks.integer("prefetch_factor", factor, 1)
        wait = _checks.timeout(timeout or None)
        if wait and not workers:
            raise ValueError("A timeout needs a thread to wait for. Pass num_workers=1 or more.")
        size = None if batch_size is None else _checks.integer("batch_size", batch_size, 1)
        seed, max_errors = _checks.seed(seed), _checks.integer("max_errors", max_errors)
        hosts = Hosts(0, 1) if hosts is None else hosts
        if not isinstance(hosts, Hosts):
            raise TypeError(f"hosts must be a prefetch.Hosts, not {hosts!r}.")
        batcher = Batcher(collate_fn, drop_last, pad_last, mask_key)
        start = worker_start.starter(worker_init_fn, worker_init_args, worker_init_kwargs, workers)

        given = {"shuffle": shuffle or None, "sampler": sampler, "batch_sampler": batch_sampler}
        orders = [name for name, value in given.items() if value is not None]
        indexed = _is_indexed(dataset, sampled=sampler is not None or batch_sampler is not None)
        _check_order(orders, indexed, size, batcher)
        if hosts.count > 1:
            _check_hosts(hosts, orders, indexed, size, batcher, max_errors)
        if size is None:
            batcher.collate = lambda one: collate_fn(one[0]) if collate_fn else one[0]

        self._epochs, sharers = Epochs(strict=bool(shuffle) and hosts.count > 1), workers
        if not indexed:
            source = Pipeline(dataset)
            self._epochs = source._epochs
            rows = order.streamed(source._stage, size or 1, batcher, start and partial(start, 0))
            if start:  # The thread that iterates needs a worker's state too, so it is worker 0.
                start, sharers = partial(start, first=1), workers - 1
        elif batch_sampler is not None:
            rows = order.sampled(dataset, batch_sampler, None, batcher)
        elif sampler is not None:
            rows = order.sampled(dataset, sampler, size or 1, batcher)
        else:
            rows = order.planned(dataset, size or 1, batcher, bool(shuffle), seed, hosts)

        plain = collate_fn is None and transform is None
        method = "each" if size is None or not indexed else records.method_for(dataset, plain)
        share = (size or 1) // hosts.count
        planned = indexed and sampler is None and batch_sampler is None
        reading = records.Records(
            dataset, share, batcher, transform, seed, max_errors, method, planned
        )
        # The buffer at the end holds one of the batches that are ahead.
        stage = records.load(rows, reading, sharers, max(1, ahead - 1), start)
        self._stage = flow.buffer(stage, "DataLoader", 1, wait) if workers else stage
        self._dataset, self._receive = dataset, worker_recv_fn
        self._batch_size = size if batch_sampler is None else None
        self._sampler, self._batch_sampler, self._workers = sampler, batch_sampler, workers

    @property
    def dataset(self) -> Any:
        """As given."""
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        """As given; None with a `batch_sampler`."""
        return self._batch_size

    @property
    def sampler(self) -> Any:
        """As given, so that `loader.sampler.set_epoch(n)` works."""
        return self._sampler

    @property
    def batch_sampler(self) -> Any:
        """As given."""
        return self._batch_sampler

    @property
    def num_workers(self) -> int:
        """As given."""
        return self._workers

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next run. Later runs follow on from it."""
        self._epochs.name_next(_checks.integer("epoch", epoch))

    def send_to_worker(self, data: Any) -> None:
        """Calls `worker_recv_fn(data)`, once and on this thread: the workers share the dataset.

        Up to `prefetch_factor * num_workers` batches (2 if that is 1), and those in any later
        buffer, may have been made already.
        """
        if self._receive is None:
            raise ValueError("There is nothing to send to. Pass worker_recv_fn to the DataLoader.")
        self._receive(data)


def _is_indexed(dataset: Any, sampled: bool) -> bool:
    # torch's IterableDataset inherits a `__getitem__` that only raises.
    streams = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if hasattr(dataset, "__getitem__") and (sampled or hasattr(dataset, "__len__")) and not streams:
        return True
    if not isinstance(dataset, Iterable) and not callable(dataset):
        raise TypeError(
            f"A dataset needs __len__ and __getitem__, or __iter__, which "
            f"{type(dataset).__name__} lacks."
        )
    return False


def _check_order(orders: list[str], indexed: bool, size: int | None, batcher: Batcher) -> None:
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


def _check_hosts(
    hosts: Hosts,
    orders: list[str],
    indexed: bool,
    size: int | None,
    batcher: Batcher,
    max_errors: int,
) -> None:
    """JAX checks nothing across hosts, so whatever could differ between them is refused."""
    if not indexed:
        fault = "an iterable dataset cannot be split. Give each host its own, and use sync_hosts()"
    elif orders not in ([], ["shuffle"]):
        fault = f"a {orders[0]} could give each another order. Use shuffle=True"
    elif size is None or size % hosts.count:
        fault = f"batch_size={size} cannot be shared equally. Use a multiple of {hosts.count}"
    elif max_errors and not batcher.pad_last:
        fault = "max_errors would shorten one host's batch. Pass pad_last=True, to mask the row"
    elif fields := varying_fields(batcher.collate):
        fault = f"the shape of {fields[0]!r} could differ. Give its Pad or Concat exactly one size"
    else:
        return
    raise ValueError(f"With {hosts.count} hosts, {fault}.")
