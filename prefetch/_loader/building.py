"""Turns the arguments of `DataLoader` into stages."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from prefetch import _checks
from prefetch._batch.types import Batch
from prefetch._core.batcher import Batcher
from prefetch._core.traits import Execution
from prefetch._devices.hosts import Hosts
from prefetch._loader import checks, iterables, plans, worker_start
from prefetch._loader.fetching import Transform
from prefetch._loader.loading import Loading, load
from prefetch._loader.rows import Rows
from prefetch._loader.weighting import Weights
from prefetch._loader.work import Unbatched, fastest_work
from prefetch._runtime.epochs import Chain, Epochs, epochs_of, stage_of
from prefetch._runtime.stage import Stage
from prefetch._stages import flow, sources


@dataclasses.dataclass(frozen=True, kw_only=True)
class Arguments:
    """Those of `DataLoader` that have an effect, as they were given."""

    dataset: Any
    batch_size: int | None
    shuffle: bool | None
    sampler: Iterable[Any] | None
    batch_sampler: Iterable[Iterable[Any]] | None
    num_workers: int
    collate_fn: Callable[[Any], Any] | None
    drop_last: bool
    timeout: float
    worker_init_fn: Callable[..., object] | None
    seed: int
    pad_last: bool
    mask_key: Hashable
    transform: Transform | None
    hosts: Hosts | None
    max_errors: int
    prefetch_factor: int | None
    worker_init_args: Sequence[Sequence[Any]] | None
    worker_init_kwargs: Sequence[Mapping[str, Any]] | None
    worker_recv_fn: Callable[[Any], object] | None
    weights: object
    num_samples: int | None


class Builder:
    """Checks the arguments as it is made."""

    def __init__(self, given: Arguments) -> None:
        _checks.function("transform", given.transform, optional=True)
        _checks.function("worker_recv_fn", given.worker_recv_fn, optional=True)
        self._given = given
        self._workers = _checks.workers("num_workers", given.num_workers)
        factor = 2 if given.prefetch_factor is None else given.prefetch_factor
        self._ahead = self._workers * _checks.integer("prefetch_factor", factor, 1)
        self._timeout = _checks.timeout(given.timeout or None)
        if self._timeout and not self._workers:
            raise ValueError("A timeout needs a thread to wait for. Pass num_workers=1 or more.")
        self._size = _checks.optional_integer("batch_size", given.batch_size, 1)
        self._seed = _checks.seed(given.seed)
        self._max_errors = _checks.integer("max_errors", given.max_errors)
        self._hosts = Hosts(0, 1) if given.hosts is None else given.hosts
        if not isinstance(self._hosts, Hosts):
            raise TypeError(f"hosts must be a prefetch.Hosts, not {self._hosts!r}.")
        self._batcher = Batcher(given.collate_fn, given.drop_last, given.pad_last, given.mask_key)
        self._on_start = worker_start.starter(
            given.worker_init_fn, given.worker_init_args, given.worker_init_kwargs, self._workers
        )
        self._sampled = given.sampler is not None or given.batch_sampler is not None
        self._indexed = checks.is_indexed(given.dataset, self._sampled)
        self._check_together()
        if self._size is None:
            self._batcher = Batcher(Unbatched(given.collate_fn), False, False)

    def epochs(self) -> Epochs:
        given = self._given
        if isinstance(given.dataset, Chain):
            return epochs_of(given.dataset)
        is_random = bool(given.shuffle) or given.weights is not None
        return Epochs(strict=is_random and self._hosts.count > 1)

    def stage(self) -> Stage[Batch]:
        given = self._given
        workers = self._workers
        on_start = self._on_start
        planner = None
        if not self._indexed:
            rows = self._streamed()
            if on_start:  # The thread that iterates needs a worker's state too, so it is worker 0.
                on_start = partial(on_start, first=1)
                workers -= 1
        elif self._sampled:
            rows = self._from_sampler()
        else:
            planner = self._planner()
            rows = plans.planned(planner)
        plain = planner is not None and given.collate_fn is None and given.transform is None
        batched = self._indexed and self._size is not None
        loading = Loading(
            dataset=given.dataset,
            kind=fastest_work(given.dataset, batched=batched, plain=plain),
            batcher=self._batcher,
            transform=given.transform,
            seed=self._seed,
            max_errors=self._max_errors,
            on_start=on_start,
            host_planner=planner if self._hosts.count > 1 else None,
        )
        # The buffer at the end holds one of the batches that are ahead.
        ahead = max(1, self._ahead - 1) if workers else 0
        stage = load(rows, loading, Execution(ahead, workers, workers_option="num_workers"))
        return flow.buffer(stage, "DataLoader", 1, self._timeout) if self._workers else stage

    def _check_together(self) -> None:
        given = self._given
        named = {
            "shuffle": given.shuffle or None,
            "sampler": given.sampler,
            "batch_sampler": given.batch_sampler,
            "weights": given.weights,
        }
        orders = [name for name, value in named.items() if value is not None]
        checks.check_order(orders, self._indexed, self._size, self._batcher)
        if given.num_samples is not None and given.weights is None:
            raise ValueError("num_samples has no effect without weights. Pass both, or use take.")
        if self._hosts.count > 1:
            checks.check_hosts(
                self._hosts, orders, self._indexed, self._size, self._batcher, self._max_errors
            )

    def _planner(self) -> plans.Planner:
        given = self._given
        return plans.Planner(
            dataset=given.dataset,
            size=self._size or 1,
            drop_last=self._batcher.drop_last,
            evens_out=self._batcher.drop_last or self._batcher.pad_last,
            shuffle=bool(given.shuffle),
            seed=self._seed,
            hosts=self._hosts,
            weights=None if given.weights is None else Weights(given.weights),
            num_samples=_checks.optional_integer("num_samples", given.num_samples, 1),
        )

    def _from_sampler(self) -> Stage[Rows]:
        given = self._given
        sampler: object = given.batch_sampler
        size = None
        if sampler is None:
            sampler = given.sampler
            size = self._size or 1
        has_draws = given.transform is not None
        return plans.sampled(given.dataset, sampler, size, self._batcher.drop_last, has_draws)

    def _streamed(self) -> Stage[Rows]:
        dataset = self._given.dataset
        if isinstance(dataset, Chain):
            records = stage_of(dataset)
        else:
            wrap = iterables.tolerant if self._max_errors else None
            records = sources.source(dataset, sources.SourceOptions(wrap=wrap))
        start = self._on_start and partial(self._on_start, 0)
        return plans.streamed(records, self._size or 1, self._batcher.drop_last, start)
