"""`Pipeline`: checks arguments, and leaves the work to the stages."""

import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from prefetch import _checks
from prefetch._batch import padding
from prefetch._batch.leaves import copy_arrays
from prefetch._batch.sharding import Devices, device_count, shard
from prefetch._devices.placement import Placement
from prefetch._runtime.epochs import Epochs
from prefetch._runtime.stage import Stage
from prefetch._stages import batching, flow, maps, mixing, packing, shuffling, sources, sync
from prefetch._state import Recipe
from prefetch._stream import Stream, known_length

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")

CollateFn = Callable[[list[Any]], Any]


class Pipeline(Generic[T_co]):
    """A recipe for a stream of items. Each method returns a new pipeline.

    Examples:
        >>> pipeline = prefetch.Pipeline(lambda: range(5)).map(lambda x: x * x).batch(2).prefetch()
        >>> [batch.tolist() for batch in pipeline]
        [[0, 1], [4, 9], [16]]

    A pipeline holds no thread. Each time it is iterated it runs as a new `Stream`, for the next
    epoch. Chains made from one pipeline share its count of epochs.

    Args:
        source: An iterable, or a function with no arguments that returns one. A function is
            called for each epoch, on the thread that reads from it.
        copy: Whether to copy each item's arrays before the source moves on, for a source that
            refills one array.
    """

    _stage: Stage
    _epochs: Epochs

    def __init__(
        self, source: Callable[[], Iterable[T_co]] | Iterable[T_co], *, copy: bool = False
    ) -> None:
        if isinstance(source, Pipeline):  # Its own stages know how to resume it.
            self._stage, self._epochs = source._stage, source._epochs
        else:
            self._stage, self._epochs = sources.source(source), Epochs()
        if copy:
            self._stage = maps.apply(self._stage, "copy", copy_arrays)

    def map(
        self, fn: Callable[[T_co], U], *, workers: int = 0, max_errors: int = 0
    ) -> "Pipeline[U]":
        """Applies `fn` to each item, always in order.

        Args:
            fn: Takes an item.
            workers: Threads to run it on, up to 1,024, which read up to eight items ahead each.
            max_errors: How many items to skip, log and count when `fn` raises an `Exception`. The
                count starts again with each run, each pass of a later `repeat`, and a resume.
        """
        _checks.function("fn", fn)
        workers = _checks.workers("workers", workers)
        max_errors = _checks.integer("max_errors", max_errors)
        return self._with(maps.map_items(self._stage, fn, workers, max_errors))

    def random_map(
        self, fn: Callable[[T_co, np.random.Generator], U], *, seed: int = 0, workers: int = 0
    ) -> "Pipeline[U]":
        """Applies `fn(item, rng)` to each item, always in order.

        The generator depends on `seed`, the epoch, the item's position and which random stage
        this is. So the draws are the same for any `workers`, and no two stages share them.
        """
        _checks.function("fn", fn)
        workers = _checks.workers("workers", workers)
        return self._with(maps.random_map(self._stage, fn, _checks.seed(seed), workers))

    def filter(self, predicate: Callable[[T_co], object]) -> "Pipeline[T_co]":
        """Keeps the items for which `predicate` is true."""
        _checks.function("predicate", predicate)
        return self._with(maps.keep(self._stage, predicate))

    def take(self, n: int) -> "Pipeline[T_co]":
        """Ends after `n` items."""
        return self._with(flow.take(self._stage, _checks.integer("n", n)))

    def repeat(self, epochs: int | None = None) -> "Pipeline[T_co]":
        """Goes through `epochs` epochs, or for ever, each in a new order. Empty data ends it."""
        epochs = None if epochs is None else _checks.integer("epochs", epochs)
        return self._with(flow.repeat(self._stage, epochs))

    def shuffle(self, buffer_size: int, *, seed: int = 0) -> "Pipeline[T_co]":
        """Draws each item from a buffer of `buffer_size`, in a new order each epoch.

        For data that can be indexed, `DataLoader(shuffle=True)` shuffles fully with no buffer.
        """
        size = _checks.integer("buffer_size", buffer_size, 1)
        return self._with(shuffling.shuffle(self._stage, size, _checks.seed(seed)))

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        pad_last: bool = False,
        mask_key: Hashable = None,
        collate_fn: CollateFn | None = None,
    ) -> "Pipeline[Any]":
        """Collates each `size` examples into a batch.

        Args:
            size: Examples in a batch.
            drop_last: Whether to leave out a short last batch.
            pad_last: Whether to fill a short last batch with copies of its last example, and to
                give every batch a mask, in the form of `pad_and_mask`.
            mask_key: As in `pad_and_mask`.
            collate_fn: Takes a list of examples; `Collate()` by default.
        """
        batcher = batching.Batcher(collate_fn, drop_last, pad_last, mask_key)
        return self._with(batching.batch(self._stage, _checks.integer("size", size, 1), batcher))

    def bucket(
        self,
        length_fn: Callable[[T_co], int],
        sizes: Sequence[int],
        batch_size: int | Sequence[int],
        *,
        collate_fn: CollateFn | None = None,
        drop_last: bool = False,
        pad_last: bool = False,
        mask_key: Hashable = None,
    ) -> "Pipeline[Any]":
        """Batches examples of like length: those that fall in the same one of `sizes`.

        Examples:
            >>> list(prefetch.Pipeline(["a", "long", "b", "word"]).bucket(len, [2, 4], 2))
            [['a', 'b'], ['long', 'word']]

        A batch is short only at the end of the data, or when its oldest example has waited for
        10,000 others (or for four times the sum of the batch sizes, if that is more).

        Args:
            length_fn: Gives an example's length.
            sizes: The longest length of each bucket, increasing.
            batch_size: One number, or one for each size.
            collate_fn: Usually `Collate({key: Pad(sizes)})`.
            drop_last: Whether to leave out the short batches at the end of the data.
            pad_last: Whether to fill short batches and give every batch a mask, as in `batch`.
            mask_key: As in `pad_and_mask`.
        """
        _checks.function("length_fn", length_fn)
        limits, counts = (
            _checks.integers("sizes", sizes),
            _checks.integers("batch_size", batch_size),
        )
        if list(limits) != sorted(set(limits)):
            raise ValueError(f"sizes must increase, but are {list(limits)}.")
        counts = counts if isinstance(batch_size, Iterable) else counts * len(limits)
        if len(counts) != len(limits):
            raise ValueError(
                f"There are {len(counts)} batch sizes for {len(limits)} sizes. "
                "Pass one number, or one for each size."
            )
        batcher = batching.Batcher(collate_fn, drop_last, pad_last, mask_key)
        return self._with(batching.bucket(self._stage, length_fn, limits, counts, batcher))

    def pack(self, length: int) -> "Pipeline[dict[str, Any]]":
        """Packs mappings of 1-D arrays, each whole, into rows of `length`.

        Examples:
            >>> (row,) = prefetch.Pipeline([{"x": [7, 8]}, {"x": [9]}]).pack(4)
            >>> {key: value.tolist() for key, value in row.items()}
            {'x': [7, 8, 9, 0], 'x_segment_ids': [1, 1, 2, 0], 'x_positions': [0, 1, 0, 0]}

        An example has the same segment id in all its fields. One that is longer than `length` is
        an error. An empty one takes no room and no id, and is counted as a skip in `report()`.
        """
        return self._with(packing.pack(self._stage, _checks.integer("length", length, 1)))

    @staticmethod
    def mix(
        pipelines: Sequence["Pipeline[U]"],
        weights: Sequence[float] | None = None,
        *,
        seed: int = 0,
        stop: Literal["first", "all"] = "first",
    ) -> "Pipeline[U]":
        """Draws each item from one of `pipelines`, at random. The result counts its own epochs.

        Args:
            pipelines: The inputs.
            weights: Their relative chances; equal by default. One with weight 0 is never read.
            seed: Sets the draws, with the epoch.
            stop: Whether to end when a draw finds the `"first"` input empty, or `"all"` of them.
        """
        if isinstance(pipelines, Pipeline) or not (inputs := [Pipeline(p) for p in pipelines]):
            raise ValueError("mix needs a list of one or more pipelines.")
        given = [1.0] * len(inputs) if weights is None else list(weights)
        if len(given) != len(inputs):
            raise ValueError(f"mix has {len(given)} weights for {len(inputs)} pipelines.")
        valid = all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in given)
        if not valid or not any(given):
            raise ValueError(
                f"weights must be finite, not negative and not all 0, but are {given}."
            )
        if stop not in ("first", "all"):
            raise ValueError(f"stop must be 'first' or 'all', not {stop!r}.")
        stages = [each._stage for each in inputs]
        stage = mixing.mix(stages, [float(w) for w in given], _checks.seed(seed), stop)
        return _from(stage, Epochs(strict=any(each._epochs.strict for each in inputs)))

    def pad_and_mask(
        self, batch_size: int, *, mask_key: Hashable = None, fill: padding.Fill = 0
    ) -> "Pipeline[Any]":
        """Applies `prefetch.pad_and_mask` to each batch."""
        size = _checks.integer("batch_size", batch_size, 1)
        padding.check_fill(fill)
        pad = partial(padding.pad_and_mask, batch_size=size, mask_key=mask_key, fill=fill)
        return self._with(maps.apply(self._stage, "pad_and_mask", pad, masks=(mask_key,)))

    def shard(self, devices: Devices = None) -> "Pipeline[Any]":
        """Applies `prefetch.shard` to each batch."""
        count = None if devices is None else device_count(devices)
        return self._with(maps.apply(self._stage, "shard", partial(shard, devices=count)))

    def prefetch(self, size: int = 5, *, timeout: float | None = None) -> "Pipeline[T_co]":
        """Runs everything before it on a background thread.

        Args:
            size: The most items to read ahead, the one being made included.
            timeout: Seconds to wait for an item before raising `TimeoutError`.
        """
        return self._buffered(_checks.integer("size", size, 1), timeout)

    def prefetch_to_device(
        self,
        size: int = 2,
        devices: Devices = None,
        *,
        sharding: Any = None,
        timeout: float | None = None,
    ) -> "Pipeline[Any]":
        """Runs everything before it, and `prefetch.to_device`, on a background thread.

        Args:
            size: The most batches to place ahead. 0 places each on demand, with no thread.
            devices: As in `to_device`.
            sharding: As in `to_device`. A `PartitionSpec` is on the mesh that is set when the
                stream is made or, if none is, on the one that is set now.
            timeout: Seconds to wait for a batch before raising `TimeoutError`.
        """
        return self._placed(size, Placement(devices, sharding), timeout)

    def sync_hosts(self, on_end: Literal["pad", "stop"] = "pad") -> "Pipeline[T_co]":
        """Makes all hosts take the same number of steps. It must come after every buffer.

        Each step costs one small collective, on the caller's thread. If one host's input fails,
        has no batch at all or differs in shape, every host gets an error.

        Args:
            on_end: `"pad"` gives a host that has finished fully masked batches. `"stop"` ends
                all hosts with the shortest.
        """
        if on_end not in ("pad", "stop"):
            raise ValueError(f"on_end must be 'pad' or 'stop', not {on_end!r}.")
        return self._with(sync.sync_hosts(self._stage, on_end))

    def iterate(
        self, state: Mapping[str, Any] | None = None, *, epoch: int | None = None
    ) -> Stream[T_co]:
        """Makes a run: of the next epoch, of `epoch`, or from a saved `state` on.

        Later runs follow on from this one.

        Raises:
            ValueError: If `state` is damaged, from another recipe or from a newer format.
        """
        if state is not None and epoch is not None:
            raise ValueError("Pass a state or an epoch, not both: a state holds its epoch.")
        for stage in self._stage.walk():
            stage.check()
        recipe = Recipe(self._stage)
        start = None if epoch is None else (_checks.integer("epoch", epoch),)
        position = self._epochs.begin(start if state is None else recipe.load(state))
        return Stream(self._stage, position, recipe)

    def __iter__(self) -> Stream[T_co]:
        return self.iterate()

    def __len__(self) -> int:
        """The number of items in one run, where that is known."""
        return known_length(self._stage.length())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._stage}>"

    def _with(self, stage: Stage) -> "Pipeline[Any]":
        return _from(stage, self._epochs)

    def _buffered(
        self, size: int, timeout: Any, name: str = "prefetch", thread_name: str | None = None
    ) -> "Pipeline[T_co]":
        stage = flow.buffer(self._stage, name, size, _checks.timeout(timeout), thread_name)
        return self._with(stage)

    def _placed(self, size: int, placement: Placement, timeout: Any) -> "Pipeline[Any]":
        size = _checks.integer("size", size)
        placed = self._with(maps.place(self._stage, placement, size))
        if size:
            return placed._buffered(size, timeout, "prefetch_to_device")
        if timeout is not None:
            raise ValueError("A timeout needs a thread to wait for. Use a size of 1 or more.")
        return placed


def _from(stage: Stage, epochs: Epochs) -> Pipeline[Any]:
    pipeline: Pipeline[Any] = object.__new__(Pipeline)
    pipeline._stage, pipeline._epochs = stage, epochs
    return pipeline
