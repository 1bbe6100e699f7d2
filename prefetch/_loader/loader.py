"""`DataLoader`: torch's interface, as a composition of stages."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from numpy.typing import ArrayLike

from prefetch import _checks
from prefetch._devices.hosts import Hosts
from prefetch._loader import indices, loading
from prefetch._loader.config import Arguments, Config
from prefetch._loader.work import Transform
from prefetch._pipeline import Pipeline
from prefetch._runtime.epochs import BasePipeline, Epochs, epochs_of
from prefetch._runtime.stage import name_of
from prefetch._stages import flow
from prefetch._state.default_seeds import Seed
from prefetch._workers.options import WorkerCount

if TYPE_CHECKING:  # Type checkers bring this module with them. Python has defaults from 3.13.
    import typing_extensions

    T_co = typing_extensions.TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = TypeVar("T_co", covariant=True)


T = TypeVar("T")

_FUNCTIONS = ("collate_fn", "worker_init_fn")


class _Given(Generic[T]):
    """An argument as it was given, unless a subclass has put something else under its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "DataLoader[Any] | None", owner: type | None = None) -> T:
        if loader is None:
            return self  # type: ignore[return-value]
        value: T = loader._shown(self._name)
        return value


class DataLoader(Pipeline[T_co]):
    """A `Pipeline` of batches from a dataset, with torch's arguments and attributes.

    Examples:
        >>> dataset = [{"x": [i, i]} for i in range(3)]
        >>> for batch in prefetch.DataLoader(dataset, batch_size=2, num_workers=2, pad_last=True):
        ...     print(batch["x"].tolist(), batch["mask"])
        [[0, 0], [1, 1]] [1. 1.]
        [[2, 2], [2, 2]] [1. 0.]

    The batches are the same for every `num_workers`, except from a torch iterable dataset on
    processes. Assigning to an attribute, such as `loader.batch_size = 8`, rebuilds the loader for
    its next epoch. A pipeline that was made from it before keeps the old value.

    [From torch](torch.md) describes the worker processes, and how iterable datasets are read.
    Each worker process takes about five file descriptors.

    Args:
        dataset: Has `__len__` and `__getitem__` (`__getitems__` is used where present), or is
            iterable. From `__getitems__`, a list is examples, and a dict or a tuple is columns,
            which your own `collate_fn` gets as they are. RNGs are then seeded once for each batch.
            A `collate_fn` gets a copy of any record that a dataset class still holds.
        batch_size: Examples in a batch, over all `hosts`. None gives single examples.
        shuffle: Whether to read in a new random order each epoch. For a DataPipe, True and False
            switch its own `shuffle()` on and off, as in torch, and None leaves that as it is.
        sampler: An iterable of indices, in place of `shuffle`.
        batch_sampler: An iterable of lists of indices, in place of `batch_size` too.
        num_workers: Workers that read and collate, up to 1,024. With 0, the caller does. `"auto"`
            starts a process for each usable core, or finds the best number of threads as it runs.
        collate_fn: Takes a list of examples; `Collate()` by default. Any torch tensors that it
            returns become NumPy arrays, but for sparse ones and a `PackedSequence`.
        pin_memory: Has no effect, nor has `pin_memory_device`: the device stage pins memory itself.
        drop_last: Whether to leave out a short last batch.
        timeout: Seconds to wait for a batch before raising `TimeoutError`; 0 for no limit. The
            start of worker processes counts towards it.
        worker_init_fn: Called on each worker before its first record, in each epoch or for each new
            copy of the dataset, with the worker's id and its entries of `worker_init_args` and
            `worker_init_kwargs`. In processes, torch's `get_worker_info()` works, and a seed that
            it gives to a global RNG does not last, since each record has its own. Threads share
            one dataset, so keep what is per worker in a `threading.local`.
        seed: Sets the order and `transform`'s RNG, with the epoch. In processes, it also seeds
            `random`, `np.random` and torch for each record. By default, each loader with `shuffle`,
            `weights` or a `transform` takes the next of 0, 1, 2 and so on. That count starts again
            in each call of a source's function, `flat_map`, `interleave` or `from_shards`. Any
            other loader has 0, as does one on several hosts or one that a `map`, `filter` or
            `apply` builds. Give one `seed` to loaders that must stay paired.
        pad_last: Whether to fill a short last batch with copies of its last example, and to give
            every batch a mask, in the form of `pad_and_mask`.
        mask_key: As in `pad_and_mask`.
        transform: `transform(example, rng)`, which gets a copy of the example. `rng` is an
            `np.random.Generator` that depends only on the seed, the epoch and the index.
        hosts: This host's share of every batch. Settings that could give hosts different shapes
            or steps raise `ValueError`. To agree on shapes and dtypes, each loader or worker
            process reads the dataset's first record once more, and again if a batch differs.
        max_errors: How many bad records to skip, log and count per epoch. Each leaves a shorter
            batch or, with `pad_last`, a masked row. A batch with no good record is left out, unless
            it is padded and comes from indexed data with no sampler. `len()` still counts it.
        prefetch_factor: Batches to read ahead for each worker, and at least 2 in all.
        persistent_workers: Whether the processes last from epoch to epoch. With `processes=True`
            they also keep their copies of the dataset.
        worker_init_args: A tuple for each worker.
        worker_init_kwargs: A dict for each worker.
        worker_recv_fn: What `send_to_worker` calls.
        weights: One for each example, in place of `shuffle`. Examples are then sampled with
            replacement, and each sample has its own `rng` in `transform`.
        num_samples: How many to sample in an epoch; by default, the dataset's length.
        processes: By default, workers that run your code (a dataset class, `transform`,
            `collate_fn` or `worker_init_fn`) are processes, each with a copy of the dataset. Those
            that only gather from arrays, tables and lists are threads, and an iterable dataset is
            read once, on threads. If the dataset cannot be copied faithfully, one thread reads
            it, with a warning. A copy may take 80% of the free memory. True always gives processes,
            at least one, and copies tensors in shared memory. False always gives threads, which
            share the dataset, so it must be thread-safe.
        executor: A `concurrent.futures.Executor` of other processes, such as Dask's, to load the
            batches on. `num_workers` then says how many are in flight. You shut it down. One that
            runs in your own process raises `ValueError`, since it would reseed your RNGs.
        generator: A `torch.Generator`, from whose initial seed the default seeds count up.
        multiprocessing_context: Any but None means `processes=True`, whichever it is.
        in_order: Has no effect: batches always come in order.
        relay_epoch: As in `Pipeline`, for the `set_epoch` of the dataset and of the sampler.
    """

    dataset = _Given[Any]()
    batch_size = _Given[int | None]()
    sampler = _Given[Any]()
    batch_sampler = _Given[Any]()
    num_workers = _Given[WorkerCount]()
    collate_fn = _Given[Any]()
    pin_memory = _Given[bool]()
    drop_last = _Given[bool]()
    timeout = _Given[float]()
    worker_init_fn = _Given[Any]()
    multiprocessing_context = _Given[Any]()
    generator = _Given[Any]()
    prefetch_factor = _Given[int | None]()
    persistent_workers = _Given[bool]()
    pin_memory_device = _Given[str]()
    in_order = _Given[bool]()

    _arguments: Arguments
    _checked: Config
    _in_subclass_init = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Iterable[Any]] | None = None,
        num_workers: WorkerCount = 0,
        collate_fn: Callable[[Any], T_co] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[..., object] | None = None,
        *,
        seed: int | None = None,
        pad_last: bool = False,
        mask_key: Hashable = None,
        transform: Transform | None = None,
        hosts: Hosts | None = None,
        max_errors: int = 0,
        prefetch_factor: int | None = 2,
        persistent_workers: bool = False,
        worker_init_args: Sequence[Sequence[Any]] | None = None,
        worker_init_kwargs: Sequence[Mapping[str, Any]] | None = None,
        worker_recv_fn: Callable[[Any], object] | None = None,
        weights: ArrayLike | None = None,
        num_samples: int | None = None,
        processes: bool | None = None,
        executor: Executor | None = None,
        generator: Any = None,
        multiprocessing_context: object = None,
        in_order: bool = True,
        pin_memory_device: str = "",
        relay_epoch: bool | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        self._build_stages(Arguments(**given), None, [])
        self._epochs = self._new_epochs()

    def __repr__(self) -> str:
        config, options = self._checked, self._checked.workers
        parts = [name_of(config.dataset)]
        with contextlib.suppress(TypeError):  # An iterable may have no length.
            parts.append(f"length={len(self)}")
        (order,) = config.orders or ["sequential"]
        parts += [f"batch_size={self.batch_size}", f"order={order}"]
        count = "auto" if options.is_auto else options.count
        kind = "processes" if options.processes else "threads"
        if config.given.executor is not None:
            kind = "executor"
        if options.pool is not None and options.pool.is_abandoned:
            count, kind = 1, "threads"
        parts.append(f"{kind}={count}" if count else "no workers")
        return f"<{type(self).__name__} {', '.join(parts)}>"

    def set_epoch(self, epoch: int) -> None:
        """Picks the epoch of the next loop. Later loops count on from it.

        It calls the `set_epoch` of the dataset and of the sampler at once, unless `relay_epoch` is
        False. To give one of them another epoch, call its own afterwards.
        """
        epoch = _checks.integer("epoch", epoch)
        self._epochs.named = epoch
        given = self._arguments
        self._checked.relay.tell_now(epoch, given.sampler, given.batch_sampler, given.dataset)

    def send_to_worker(self, data: Any) -> None:
        """Has `worker_recv_fn(data)` called on every copy of the dataset.

        Threads share one, so that is a call on this thread. Each process gets the message before
        its next batch, and again whenever it starts on a new copy, so all messages are kept.

        Up to `prefetch_factor * num_workers` batches (2 if that is 1), and those in any later
        buffer, may have been made already.
        """
        if self._arguments.worker_recv_fn is None:
            raise ValueError("There is nothing to send to. Pass worker_recv_fn to the DataLoader.")
        pool = self._checked.workers.pool
        is_sent = pool is not None and pool.send(data)
        if not is_sent or self._checked.is_read_once:
            self._arguments.worker_recv_fn(data)

    def __init_subclass__(cls, **options: Any) -> None:
        """Marks a loader for as long as a subclass's `__init__` runs."""
        super().__init_subclass__(**options)
        init = vars(cls).get("__init__")
        if init is None:
            return

        @functools.wraps(init)
        def marked_init(self: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
            outer = self._in_subclass_init
            self._in_subclass_init = True
            try:
                init(self, *args, **kwargs)
            finally:
                self._in_subclass_init = outer

        cls.__init__ = marked_init  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        is_argument = "_checked" in vars(self) and name in vars(self._arguments)
        if not is_argument or self._belongs_to_subclass(name):
            super().__setattr__(name, value)
            return
        # Assigning back what `_shown` makes up, such as the default collator, changes nothing.
        if value is not self._shown(name) or value is getattr(self._arguments, name):
            self._reassign(name, value)
        vars(self).pop(name, None)
        if not hasattr(type(self), name):
            vars(self)[name] = value

    def __getstate__(self) -> dict[str, Any]:
        """Stages are closures, so a copy builds its own from the arguments."""
        state = {**vars(self), "_messages": self._checked.workers.messages}
        state["_seed"] = self._checked.seed
        del state["_stage"], state["_checked"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build_stages(self._arguments, vars(self).pop("_seed"), vars(self).pop("_messages"))

    def _belongs_to_subclass(self, name: str) -> bool:
        """A subclass may have a use of its own for a name such as `transform` or `seed`."""
        if type(self) is DataLoader:
            return False
        if self._in_subclass_init and name in _FUNCTIONS and getattr(self._arguments, name):
            return True  # It has passed up a wrapper, and keeps the function that is inside.
        return name == "generator" or not isinstance(getattr(type(self), name, None), _Given)

    def _reassign(self, name: str, value: Any) -> None:
        old = self._checked
        self._build_stages(self._arguments.replace(**{name: value}), old.seed, old.workers.messages)
        if isinstance(self._checked.dataset, BasePipeline) or isinstance(old.dataset, BasePipeline):
            self._epochs = self._new_epochs()

    def _build_stages(self, arguments: Arguments, seed: Seed | None, messages: list[Any]) -> None:
        """`seed` and `messages` are what it had before an assignment or a copy."""
        config = Config(arguments, seed)
        config.workers.messages.extend(messages)
        if config.is_indexed:
            plan = indices.sampled if config.is_sampled else indices.planned
            stage = loading.load(plan(config), config)
        elif config.reads_copies:
            stage = loading.load_copies(config)
        else:
            stage = loading.streamed(config)
        if config.workers.count:
            stage = flow.buffer(stage, "DataLoader", 1, config.timeout)
        self._arguments = arguments
        self._checked = config
        self._stage = stage

    def _new_epochs(self) -> Epochs:
        dataset = self._checked.dataset
        return epochs_of(dataset) if isinstance(dataset, BasePipeline) else Epochs()

    def _shown(self, name: str) -> Any:
        if "_arguments" not in vars(self):
            raise AttributeError(f"{name} is not set before DataLoader.__init__ has run.")
        if name == "batch_size" and self._arguments.batch_sampler is not None:
            return None
        if name == "collate_fn" and self._arguments.batch_size is not None:
            return self._checked.batcher.collate_fn
        return getattr(self._arguments, name)
