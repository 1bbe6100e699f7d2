"""Turns the arguments of `DataLoader` into stages."""

import dataclasses
from collections.abc import Generator, Sequence
from functools import partial

from prefetch import _checks
from prefetch._batch.batcher import Batcher
from prefetch._batch.collate import is_library_collator
from prefetch._datasets.dataset import can_gather
from prefetch._devices.hosts import Hosts
from prefetch._interop import datapipes, pytorch
from prefetch._loader import arguments, plans, samplers, streaming
from prefetch._loader.arguments import Arguments, seed_of
from prefetch._loader.assembling import Unbatched
from prefetch._loader.getitems import GetItems
from prefetch._loader.layouts import Reference
from prefetch._loader.loading import Loading, load
from prefetch._loader.rows import Rows
from prefetch._loader.weighting import Weights
from prefetch._loader.work import EachRecord, Gather
from prefetch._processes.availability import choose_workers
from prefetch._runtime.epochs import Chain, Epochs, epochs_of, stage_of
from prefetch._runtime.stage import Stage, name_of
from prefetch._runtime.traits import Execution
from prefetch._stages import flow, sources
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._state.default_seeds import Seed
from prefetch._types import Batch
from prefetch._workers.options import WorkerOptions


class Builder:
    """Checks the arguments as it is made."""

    def __init__(self, given: Arguments, earlier_seed: Seed | None = None) -> None:
        _checks.function("transform", given.transform, optional=True)
        _checks.function("worker_recv_fn", given.worker_recv_fn, optional=True)
        self._shuffles_datapipe = False
        if given.shuffle is not None and datapipes.is_datapipe(given.dataset):
            self._shuffles_datapipe = bool(given.shuffle)
            datapipe = datapipes.with_shuffle(given.dataset, self._shuffles_datapipe)
            given = given.replace(dataset=datapipe, shuffle=None)
        self._given = given
        self._sampled = given.sampler is not None or given.batch_sampler is not None
        self._indexed = arguments.is_map_style(given.dataset, self._sampled)
        self._in_memory = self._indexed and arguments.only_holds_data(given.dataset)
        processes = given.processes if given.multiprocessing_context is None else True
        self._is_default = processes is None
        if self._is_default:
            processes = self._indexed and self._runs_user_code()
        self.worker_options = choose_workers(
            "num_workers",
            given.num_workers,
            processes,
            bool(given.persistent_workers),
            self._is_default,
        )
        factor = 2 if given.prefetch_factor is None else given.prefetch_factor
        self._factor = _checks.integer("prefetch_factor", factor, 1)
        self._timeout = _checks.timeout(given.timeout or None)
        if self._timeout and not self.worker_options.count:
            raise ValueError("A timeout needs a thread to wait for. Pass num_workers=1 or more.")
        self._size = _checks.optional_integer("batch_size", given.batch_size, 1)
        self.seed = seed_of(given, earlier_seed)
        self._max_errors = _checks.integer("max_errors", given.max_errors)
        self._hosts = Hosts(0, 1) if given.hosts is None else given.hosts
        if not isinstance(self._hosts, Hosts):
            raise TypeError(f"hosts must be a prefetch.Hosts, not {self._hosts!r}.")
        self.batcher = Batcher(given.collate_fn, given.drop_last, given.pad_last, given.mask_key)
        arguments.check_worker_init(
            given.worker_init_fn,
            given.worker_init_args,
            given.worker_init_kwargs,
            None if self.worker_options.is_auto else self.worker_options.count,
        )
        self._copies = processes and not self._indexed and pytorch.expects_copies(given.dataset)
        if self._copies and self.worker_options.is_auto:
            raise ValueError(
                "Each process reads its own copy of an iterable dataset, so the order depends on "
                'their number. Pass a number for num_workers, not "auto".'
            )
        self._check_together()
        _checks.optional_flag("relay_epoch", given.relay_epoch)
        self.relay = EpochRelay(given.relay_epoch)
        if self._size is None:
            self.batcher = Batcher(Unbatched(given.collate_fn), False, False)
        is_shuffled = given.shuffle or self._shuffles_datapipe or given.weights is not None
        if given.hosts is not None:
            self.seed.share()
        elif is_shuffled or given.transform is not None:
            self.seed.number(given.generator)

    def epochs(self) -> Epochs:
        given = self._given
        if isinstance(given.dataset, Chain):
            return epochs_of(given.dataset)
        is_random = bool(given.shuffle) or given.weights is not None
        return Epochs(strict=is_random and self._hosts.count > 1)

    def stage(self) -> Stage[Batch]:
        loading = self._loading()
        execution = self._execution(self.worker_options)
        if self._copies:
            size = self._size or 1
            in_turn = streaming.turns(
                loading.dataset, self.worker_options.count, size, self.batcher.drop_last, self.relay
            )
            stage = streaming.load_copies(in_turn, loading, execution)
        elif not self._indexed:
            stage = self._streamed(loading)
        elif self._sampled:
            stage = load(self._from_sampler(), loading, self._fastest_work(), execution)
        else:
            planner = self._planner()
            if self._hosts.count > 1:
                loading = dataclasses.replace(loading, shared_layout=Reference())
            rows = plans.planned(planner, self.relay)
            stage = load(rows, loading, self._fastest_work(), execution)
        return (
            flow.buffer(stage, "DataLoader", 1, self._timeout)
            if self.worker_options.count
            else stage
        )

    def send(self, message: object) -> None:
        """Gives `message` to every copy of the dataset that is read."""
        pool = self.worker_options.pool
        is_sent = pool is not None and pool.send(message)
        if not is_sent or not (self._indexed or self._copies):
            self._given.worker_recv_fn(message)

    def _runs_user_code(self) -> bool:
        given = self._given
        has_hooks = given.transform is not None or given.worker_init_fn is not None
        has_collator = given.collate_fn is not None and not is_library_collator(given.collate_fn)
        return has_hooks or has_collator or not self._in_memory

    def _loading(self) -> Loading:
        given = self._given
        on_start = None
        if given.worker_init_fn is not None and self.worker_options.count:
            on_start = arguments.WorkerStart(
                given.worker_init_fn, given.worker_init_args, given.worker_init_kwargs
            )
        return Loading(
            name=name_of(given.dataset),
            dataset=given.dataset,
            batcher=self.batcher,
            transform=given.transform,
            seed=self.seed,
            max_errors=self._max_errors,
            on_start=on_start,
            worker_recv_fn=given.worker_recv_fn,
            is_stable=self._in_memory,
            writes_rows=given.collate_fn is None and self._size is not None,
            shared_layout=None,
            worker_options=self.worker_options,
            relays_epoch=given.relay_epoch is not False,
        )

    def _fastest_work(self) -> type[EachRecord]:
        given = self._given
        if self._size is None:
            return EachRecord
        plain = not self._sampled and given.collate_fn is None and given.transform is None
        if plain and can_gather(given.dataset):
            return Gather
        return GetItems if pytorch.has_getitems(given.dataset) else EachRecord

    def _execution(self, worker_options: WorkerOptions) -> Execution:
        if not worker_options.count:
            return worker_options.execution(ahead=0)
        # Threads that size themselves ask for more as they need it.
        workers = 2 if worker_options.sizes_itself else self.worker_options.count
        # The buffer at the end holds one of the batches that are ahead.
        return worker_options.execution(ahead=max(1, self._factor * workers - 1))

    def _check_together(self) -> None:
        given = self._given
        named = {
            "shuffle": given.shuffle or None,
            "sampler": given.sampler,
            "batch_sampler": given.batch_sampler,
            "weights": given.weights,
        }
        orders = [name for name, value in named.items() if value is not None]
        arguments.check_order(orders, self._indexed, self._size, self.batcher)
        if given.num_samples is not None and given.weights is None:
            raise ValueError("num_samples has no effect without weights. Pass both, or use take.")
        if self._hosts.count > 1:
            arguments.check_hosts(
                self._hosts, orders, self._indexed, self._size, self.batcher, self._max_errors
            )

    def _planner(self) -> plans.Planner:
        given = self._given
        return plans.Planner(
            dataset=given.dataset,
            size=self._size or 1,
            drop_last=self.batcher.drop_last,
            evens_out=self.batcher.drop_last or self.batcher.pad_last,
            shuffle=bool(given.shuffle),
            seed=self.seed,
            hosts=self._hosts,
            has_hosts=given.hosts is not None,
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
        has_draws = given.transform is not None or self.worker_options.processes
        return samplers.sampled(
            given.dataset, sampler, size, self.batcher.drop_last, has_draws, self.relay
        )

    def _streamed(self, loading: Loading) -> Stage[Batch]:
        """An iterable dataset that is read once, in this process."""
        dataset = self._given.dataset
        if isinstance(dataset, Chain):
            records = sources.adopted(stage_of(dataset), None, self._given.relay_epoch is not None)
        else:
            wrap = streaming.tolerant if self._max_errors else None
            seed = self.seed if self._shuffles_datapipe else None
            on_open = partial(streaming.open_here, self.relay, seed)
            records = sources.source(dataset, sources.SourceOptions(on_open=on_open, wrap=wrap))
        worker_options = self.worker_options
        start = None
        may_split = loading.on_start is not None and not isinstance(
            dataset, Chain | Generator | Sequence
        )
        is_in_doubt = self._is_default and may_split and worker_options.count > 1
        if worker_options.processes:
            loading = dataclasses.replace(loading, dataset=None)
        elif loading.on_start is not None:
            # The thread that iterates needs a worker's state too, so it is worker 0.
            start = partial(loading.on_start, 0)
            worker_options = (
                worker_options
                if worker_options.is_auto
                else WorkerOptions(worker_options.argument, worker_options.count - 1)
            )
            others = partial(loading.on_start, first=1)
            loading = dataclasses.replace(loading, on_start=others, worker_options=worker_options)
        rows = streaming.streamed(
            records, self._size or 1, self.batcher.drop_last, start, is_in_doubt
        )
        return load(rows, loading, EachRecord, self._execution(worker_options))
