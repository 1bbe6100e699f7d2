"""`Pipeline`: checks arguments, and leaves the work to the stages."""

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from prefetch import _checks
from prefetch._batch import padding
from prefetch._batch.batcher import Batcher
from prefetch._batch.sharding import Devices, device_count
from prefetch._devices.hosts import Hosts
from prefetch._devices.mesh import PMAP_AXIS
from prefetch._devices.placement import Keys, Placement
from prefetch._processes.availability import choose_workers
from prefetch._runtime.epochs import BasePipeline, Epochs, assemble, epochs_of, stage_of
from prefetch._runtime.stage import Stage, name_of
from prefetch._stages import (
    applying,
    batching,
    caching,
    flow,
    generators,
    interleaving,
    joining,
    maps,
    mixing,
    packing,
    placing,
    shuffling,
    sources,
    splitting,
    sync,
)
from prefetch._stages.epoch_relay import EpochRelay
from prefetch._stages.sources import SourceOptions
from prefetch._state.default_seeds import FunctionCall
from prefetch._stream import Stream, known_length
from prefetch._types import Array, Batch
from prefetch._workers.options import WorkerCount, WorkerOptions

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")


class Pipeline(BasePipeline, Generic[T_co]):
    """A source of items, and the stages that follow it. Each method returns a new pipeline.

    Examples:
        >>> pipeline = prefetch.Pipeline(lambda: range(5)).map(lambda x: x * x).batch(2).prefetch()
        >>> [batch.tolist() for batch in pipeline]
        [[0, 1], [4, 9], [16]]

    A pipeline holds no thread. Each loop over it is a new `Stream`, for the next epoch. Pipelines
    that are built on one source share its epoch count, but going back to an earlier epoch in one
    never makes another repeat an epoch.

    Args:
        source: An iterable, or a function with no arguments that returns one. A function is
            called for each epoch, on the thread that reads from it.
        copy: By default, a stage that holds items copies whatever the source or a `map` could still
            change: containers, and writable arrays, tensors and images that your code can still
            reach. It never copies the items of a list or array source, read-only memory,
            broadcasts, JAX arrays, objects of other classes, or a part that contains itself. False
            promises that the source and the maps change nothing. True makes a deep copy of each
            item of the source, also of an object of your own class.
        length: How many items an epoch has, for `len()`. Any other number raises.
        own_state: Whether to resume through the `state_dict` and `load_state_dict`, or `get_state`
            and `set_state`, of the source or its iterator, rather than by reading it again. That
            state is taken every 256 items, or each second from a slow source, and must be
            JSON-serializable. A resume trusts it, so build the source as it was, seeds included.
            Each epoch must start from the source's beginning. Unless the source is Hugging Face's,
            nothing else may read it at the same time.
        name: What reports and errors call the source.
        relay_epoch: Whether to call the source's own `set_epoch` in every epoch, or never. By
            default `repeat`, `iterate(epoch=n)` and their resumes call it, unless you have set its
            `epoch` attribute (or `_epoch`, `current_epoch`, `_current_epoch` or `cur_epoch`). An
            attribute that starts above 0 counts as set.
    """

    def __init__(
        self,
        source: Callable[[], Iterable[T_co]] | Iterable[T_co],
        *,
        copy: bool | None = None,
        length: int | None = None,
        own_state: bool = False,
        name: str | None = None,
        relay_epoch: bool | None = None,
    ) -> None:
        _checks.optional_flag("relay_epoch", relay_epoch)
        length = _checks.optional_integer("length", length)
        if isinstance(source, Pipeline):  # Its own stages know how to resume it.
            has_options = length is not None or own_state or relay_epoch is not None
            self._stage = sources.adopted(stage_of(source), name, has_options)
            self._epochs = epochs_of(source)
        else:
            relay = EpochRelay(relay_epoch)
            options = SourceOptions(name, length, bool(own_state), on_open=relay.tell)
            self._stage = sources.source(source, options)
            self._epochs = Epochs()
        self._stage = generators.with_copy(self._stage, copy)

    @staticmethod
    def per_epoch(fn: Callable[[int], Iterable[U]]) -> "Pipeline[U]":
        """A pipeline whose source is `fn(epoch)`.

        Examples:
            >>> list(prefetch.Pipeline.per_epoch(lambda epoch: [epoch, epoch]).repeat(2))
            [0, 0, 1, 1]
        """
        _checks.function("fn", fn)
        return _pipeline(sources.source(fn, SourceOptions(takes_epoch=True)), Epochs())

    def map(
        self,
        fn: Callable[[T_co], U],
        *,
        workers: WorkerCount = 0,
        max_errors: int = 0,
        name: str | None = None,
        processes: bool = False,
        executor: Executor | None = None,
    ) -> "Pipeline[U]":
        """Applies `fn` to each item, always in order.

        Args:
            fn: Takes the item itself, not a copy. With several threads, it must be thread-safe.
            workers: Threads to run it on, up to 1,024, which read up to 8 items ahead each.
                `"auto"` finds the number as it runs, and reads about 32 items ahead for each.
            processes: Whether the workers are processes, at least one, or with `"auto"` one for
                each core. `fn`, the items and the results are then pickled, and the global RNGs
                are seeded for each item. Each process reads up to 128 cheap items ahead. With
                this or `"auto"`, the read-ahead grows only as far as an estimated 512 MB.
            executor: A `concurrent.futures.Executor` of other processes, such as Dask's, to run on
                as with `processes=True`. `workers` then says how many items are in flight.
            max_errors: How many items to skip, log and count when `fn` raises an `Exception`. The
                count starts again with each epoch, and on resume.
            name: What reports and errors call this stage.
        """
        pool = choose_workers("workers", workers, processes, executor=executor)
        options = _map_options("map", fn, pool, max_errors, name)
        return self._with(maps.map_items(self._stage, fn, options))

    def random_map(
        self,
        fn: Callable[[T_co, np.random.Generator], U],
        *,
        seed: int = 0,
        workers: WorkerCount = 0,
        max_errors: int = 0,
        name: str | None = None,
        processes: bool = False,
        executor: Executor | None = None,
    ) -> "Pipeline[U]":
        """Applies `fn(item, rng)` to each item, always in order.

        `rng` is an `np.random.Generator` that depends on `seed`, the epoch, the item's position and
        which random stage this is. So it is the same for any `workers`, and no two stages share
        one. The other arguments are as in `map`.
        """
        pool = choose_workers("workers", workers, processes, executor=executor)
        options = _map_options("random_map", fn, pool, max_errors, name)
        return self._with(maps.random_map(self._stage, fn, _checks.seed(seed), options))

    def flat_map(
        self,
        fn: Callable[[T_co], Iterable[U]],
        *,
        workers: WorkerCount = 0,
        max_errors: int = 0,
        name: str | None = None,
        processes: bool = False,
    ) -> "Pipeline[U]":
        """Gives the items of `fn(item)` for each item, always in order.

        Examples:
            >>> list(prefetch.Pipeline(["a b", "c"]).flat_map(str.split))
            ['a', 'b', 'c']

        A returned `Pipeline` runs in the epoch of its item. Inner pipelines with the same `seed`
        shuffle in the same order, so pass each its own. An input that has `set_epoch` and an
        `epoch`, as Hugging Face's do, gets that epoch too, unless you have set another. For any
        other input's `set_epoch` to be called, return `Pipeline(input)`.

        On resume, a `Pipeline`, a list or an indexed dataset jumps to its position, and any other
        input is read again up to there.

        Args:
            fn: Returns an iterable or a `Pipeline`, which is closed when it ends or fails.
            workers: Threads that read, each input up to 128 items ahead. As many inputs are opened
                ahead of the one in use.
            processes: As in `map`. With this, or with `workers="auto"`, a worker makes all the
                items of an input before it hands any over, no `set_epoch` is called, and `fn`
                cannot return a `Pipeline`.
            max_errors: How many inputs may fail. The rest of each is skipped, logged and counted.
            name: What reports and errors call this stage.
        """
        pool = choose_workers("workers", workers, processes)
        options = _map_options("flat_map", fn, pool, max_errors, name)
        return self._with(interleaving.flat_map(self._stage, fn, options))

    def interleave(
        self,
        open_fn: Callable[[T_co], Iterable[U]],
        cycle: int = 4,
        *,
        block: int = 1,
        workers: WorkerCount = 0,
        max_errors: int = 0,
    ) -> "Pipeline[U]":
        """Keeps `cycle` inputs open, and takes `block` items from each in turn.

        Examples:
            >>> "".join(prefetch.Pipeline(["aaa", "b", "cc"]).interleave(list, 2))
            'abaacc'

        When an input has no more, the next takes its place and the turn passes on. A resume opens
        only the inputs that were open. Each input is treated as in `flat_map`.

        Args:
            open_fn: Takes an item, such as a path, and returns an iterable or a `Pipeline`.
            cycle: How many inputs take turns.
            block: How many items each gives in its turn.
            workers: Threads that read the open inputs, and as many more that are opened ahead.
                The order does not depend on them. `"auto"` is one for each open input.
            max_errors: As in `flat_map`.
        """
        _checks.function("open_fn", open_fn)
        cycle = _checks.integer("cycle", cycle, 1)
        if workers == "auto":
            workers = min(cycle, _checks.MAX_WORKERS)
        options = interleaving.Options(
            f"interleave({name_of(open_fn)})",
            _checks.integer("max_errors", max_errors),
            _checks.workers("workers", workers),
            cycle,
            _checks.integer("block", block, 1),
        )
        return self._with(interleaving.interleave(self._stage, open_fn, options))

    def filter(
        self, predicate: Callable[[T_co], object], *, name: str | None = None
    ) -> "Pipeline[T_co]":
        """Keeps the items for which `predicate` is true."""
        _checks.function("predicate", predicate)
        return self._with(maps.keep(self._stage, predicate, name))

    def apply(
        self,
        fn: Callable[[Iterator[T_co], Any], Generator[U, None, Any]],
        state: Any = None,
        *,
        name: str | None = None,
    ) -> "Pipeline[U]":
        """A stateful stage of your own, which resumes exactly.

        Examples:
            >>> def running_total(items, total):
            ...     for _, item in zip(range(100), items):
            ...         total += item
            ...         yield total
            ...     return total
            >>> list(prefetch.Pipeline([1, 2, 3]).apply(running_total, 0))
            [1, 3, 6]

        `fn` is called again and again, up to the call in which the items run out. That call may
        find none at all, and is the place to yield what is left in the state. A resume makes only
        the current call again, so keep each call short, and let it depend on its arguments alone.

        Args:
            fn: A generator function of `(items, state)`. It reads some items, yields some, and
                returns the state for its next call. A call that does neither is an error.
            state: What each epoch starts from. A state passes through JSON, so a tuple comes back
                as a list.
            name: What reports and errors call this stage.
        """
        _checks.function("fn", fn)
        return self._with(applying.apply(self._stage, fn, state, name))

    def for_host(self, hosts: Hosts) -> "Pipeline[T_co]":
        """This host's items: every `hosts.count`-th, from `hosts.index`.

        Examples:
            >>> list(prefetch.Pipeline(range(7)).for_host(prefetch.Hosts(1, 3)))
            [1, 4]

        From indexed data, also through `map`, the other hosts' items are never read. The hosts may
        get different numbers of items, so end with `sync_hosts`.

        All hosts must split the same sequence. So after a shuffle, use `repeat`, or name each epoch
        but the first with `iterate(epoch=n)`. Before this stage, `max_errors` works only in a `map`
        that nothing but maps and buffers follow. Any other stage raises in place of a skip.

        One host's state serves any host, on any number of hosts, if only maps, batching, padding
        and buffers follow. Otherwise, save with `gather_state`.
        """
        if not isinstance(hosts, Hosts):
            raise TypeError(f"hosts must be a prefetch.Hosts, not {hosts!r}.")
        return self._with(splitting.for_host(self._stage, hosts))

    def take(self, n: int) -> "Pipeline[T_co]":
        """Ends after `n` items."""
        return self._with(flow.take(self._stage, _checks.integer("n", n)))

    def skip(self, n: int) -> "Pipeline[T_co]":
        """Leaves out the first `n` items of each epoch.

        Examples:
            >>> list(prefetch.Pipeline(range(5)).skip(3))
            [3, 4]

        From indexed data or a `DataLoader` with no sampler they are not read, also through `map`
        and `repeat`, unless `max_errors` could leave one out.
        """
        return self._with(flow.skip(self._stage, _checks.integer("n", n)))

    def repeat(self, epochs: int | None = None) -> "Pipeline[T_co]":
        """Goes through `epochs` epochs, or for ever, each in a new order.

        An empty epoch ends it. A filter that lets nothing through for 1,000 epochs is an error.
        """
        epochs = _checks.optional_integer("epochs", epochs)
        return self._with(flow.repeat(self._stage, epochs))

    def cache(self, *, max_bytes: int | None = None) -> "Pipeline[T_co]":
        """Keeps in memory the first epoch that runs to its end, and serves later ones from it.

        Each item is a copy, so later stages may change it. Hold on to the result, since the cache
        belongs to it and to the pipelines built on it. Every epoch is then the same, so put
        `shuffle` and random augmentation after it.

        Args:
            max_bytes: An epoch that needs more than this raises.
        """
        max_bytes = _checks.optional_integer("max_bytes", max_bytes)
        return self._with(caching.cache(self._stage, max_bytes))

    def shuffle(self, buffer_size: int | None = None, *, seed: int = 0) -> "Pipeline[T_co]":
        """Shuffles the items, in a new order each epoch.

        Examples:
            >>> sorted(prefetch.Pipeline(range(4)).map(str).shuffle())
            ['0', '1', '2', '3']

        Args:
            buffer_size: Each item is picked from a buffer of this many. With no size, indexed data
                is shuffled in full, also behind `map` and `skip`: the source is read in the new
                order, so nothing is held, and a resume reads nothing again.
            seed: Sets the order, with the epoch.
        """
        size = _checks.optional_integer("buffer_size", buffer_size, 1)
        if size is None:
            return self._with(shuffling.shuffle_all(self._stage, _checks.seed(seed)))
        return self._with(shuffling.shuffle(self._stage, size, _checks.seed(seed)))

    def batch(
        self,
        size: int,
        *,
        drop_last: bool = False,
        pad_last: bool = False,
        mask_key: Hashable = None,
        collate_fn: Callable[[list[T_co]], Batch] | None = None,
    ) -> "Pipeline[Batch]":
        """Collates each `size` examples into a batch.

        A `collate_fn` is called once for each batch, with its real examples. With `pad_last`, its
        result needs one row for each example that is not `None`, and is then padded. For any other
        result, pass `collate_fn=list`, which gives `(examples, mask)`, and collate in a `map`.

        Args:
            size: Examples in a batch.
            drop_last: Whether to leave out a short last batch.
            pad_last: Whether to fill a short last batch with copies of its last example, and to
                give every batch a mask, in the form of `pad_and_mask`. The masks, lengths and
                segment ids that this library made say "padding" on those rows.
            mask_key: As in `pad_and_mask`.
            collate_fn: Takes a list of examples; `Collate()` by default.
        """
        batcher = Batcher(collate_fn, drop_last, pad_last, mask_key)
        return self._with(batching.batch(self._stage, _checks.integer("size", size, 1), batcher))

    def unbatch(self) -> "Pipeline[Any]":
        """Gives each row of each batch, as an example.

        Examples:
            >>> list(prefetch.Pipeline([{"tokens": [[1, 2], [3]], "name": ["a", "b"]}]).unbatch())
            [{'tokens': [1, 2], 'name': 'a'}, {'tokens': [3], 'name': 'b'}]

        An array gives views of its rows. A list gives its entries, so a tokenizer's ragged output
        works, unless `Collate` or torch's default collator has made it of fields. A scalar or a
        string goes to every example. Fields of unequal length are an error. Padding rows are kept,
        with their mask.
        """
        return self._with(batching.unbatch(self._stage))

    def stack(self, n: int, *, drop_last: bool = False) -> "Pipeline[Batch]":
        """Puts each `n` batches on a new leading axis, for gradient accumulation or `lax.scan`.

        Examples:
            >>> batches = prefetch.DataLoader([{"x": i} for i in range(5)], 2, pad_last=True)
            >>> [stacked["mask"].tolist() for stacked in batches.stack(2)]
            [[[1.0, 1.0], [1.0, 1.0]], [[1.0, 0.0], [0.0, 0.0]]]

        A short last group is filled with fully masked batches: copies of the last one or, if your
        code has seen the mask, zeros. If the batches have no mask that is an error, unless
        `drop_last` leaves the group out.
        """
        return self._with(batching.stack(self._stage, _checks.integer("n", n, 1), bool(drop_last)))

    def bucket(
        self,
        length_fn: Callable[[T_co], int],
        sizes: Sequence[int],
        batch_size: int | Sequence[int],
        *,
        collate_fn: Callable[[list[T_co]], Batch] | None = None,
        drop_last: bool = False,
        pad_last: bool = False,
        mask_key: Hashable = None,
    ) -> "Pipeline[Batch]":
        """Batches examples of similar length: those that fall in the same one of `sizes`.

        Examples:
            >>> list(prefetch.Pipeline(["a", "long", "b", "word"]).bucket(len, [2, 4], 2))
            [['a', 'b'], ['long', 'word']]

        A batch is short only at the end of the data, or when its oldest example has waited for
        10,000 others (or for four times the sum of the batch sizes, if that is more).

        Args:
            length_fn: Gives an example's length: with several padded fields, the longest's.
            sizes: The longest length of each bucket, increasing.
            batch_size: One number, or one for each size.
            collate_fn: Usually `Collate({key: Pad(sizes)})`, which pads to the bucket's size.
            drop_last: Whether to leave out the short batches at the end of the data. Earlier ones
                are kept, so that a rare length is never lost.
            pad_last: Whether to fill short batches and give every batch a mask, as in `batch`.
            mask_key: As in `pad_and_mask`.
        """
        _checks.function("length_fn", length_fn)
        limits = _checks.integers("sizes", sizes)
        if list(limits) != sorted(set(limits)):
            raise ValueError(f"sizes must increase, but are {list(limits)}.")
        counts = _checks.integers("batch_size", batch_size)
        if not isinstance(batch_size, Iterable):
            counts *= len(limits)
        if len(counts) != len(limits):
            raise ValueError(
                f"There are {len(counts)} batch sizes for {len(limits)} sizes. "
                "Pass one number, or one for each size."
            )
        batcher = Batcher(collate_fn, drop_last, pad_last, mask_key)
        return self._with(batching.bucket(self._stage, length_fn, limits, counts, batcher))

    def pack(
        self,
        length: packing.Lengths,
        *,
        overflow: packing.Overflow = "error",
        fill: packing.TokenFill = 0,
    ) -> "Pipeline[dict[str, Array]]":
        """Packs mappings of 1-D arrays, each whole, into rows of `length`.

        Examples:
            >>> (row,) = prefetch.Pipeline([{"x": [7, 8]}, {"x": [9]}]).pack(4)
            >>> {key: value.tolist() for key, value in row.items()}
            {'x': [7, 8, 9, 0], 'x_segment_ids': [1, 1, 2, 0], 'x_positions': [0, 1, 0, 0]}

        An example has the same segment id in all its fields, and a scalar field is repeated for
        each token. An empty example takes no room and no id, and `report()` counts it as a skip.
        If the fields differ in length, the example takes the room of its longest. Examples are
        packed in blocks of about 256 rows or 8,192 examples, which is all that is held.

        Args:
            length: Tokens in a row, or a dict with a length for every key, scalars included. An
                example goes into a row if every key fits.
            overflow: For a longer example: an `"error"`, `"split"` into pieces that are packed as
                examples of their own (only with one length), or `"truncate"`.
            fill: The value of the padding, or one for each key, with 0 for those left out.
        """
        length = packing.check_lengths(length, overflow)
        packing.check_token_fill(fill)
        return self._with(packing.pack(self._stage, length, overflow, fill))

    def chunk(
        self, length: int, *, fill: packing.TokenFill = 0, drop_last: bool = False
    ) -> "Pipeline[dict[str, Array]]":
        """Joins mappings of 1-D arrays end to end, and cuts rows of `length`, with `pack`'s fields.

        Examples:
            >>> rows = prefetch.Pipeline([{"x": [7, 8]}, {"x": [1, 2, 3]}]).chunk(3)
            >>> [[value.tolist() for value in row.values()] for row in rows]
            [[[7, 8, 1], [1, 1, 2], [0, 1, 0]], [[2, 3, 0], [1, 1, 0], [0, 1, 0]]]

        After a cut, the rest of an example is segment 1 of the next row, and its positions start
        again from 0. An example's fields must have one length, so shift the targets before this.
        An empty example is left out, and counted as a skip.

        Args:
            length: Tokens in a row.
            fill: As in `pack`. Only the last row is padded.
            drop_last: Whether to leave out a last row that is not full.
        """
        length = _checks.integer("length", length, 1)
        packing.check_token_fill(fill)
        return self._with(packing.chunk(self._stage, length, fill, bool(drop_last)))

    @staticmethod
    def mix(
        pipelines: Sequence["Pipeline[U]"] | Mapping[str, "Pipeline[U]"],
        weights: mixing.Weights | mixing.Schedule | None = None,
        *,
        seed: int = 0,
        stop: mixing.Stop = "first",
    ) -> "Pipeline[U]":
        """Picks each item from one of `pipelines`, at random. The result counts its own epochs.

        Examples:
            >>> inputs = {"web": prefetch.Pipeline("www"), "code": prefetch.Pipeline("cc")}
            >>> sorted(prefetch.Pipeline.mix(inputs, {"web": 3, "code": 1}, stop="all"))
            ['c', 'c', 'w', 'w', 'w']

        Inputs of one length that shuffle with one `seed` have the same permutation. An empty input
        under `repeat` is an error.

        Args:
            pipelines: A list, or a dict by name. On resume, named inputs are matched by name, so
                they may be reordered, added or removed, and a new one starts at its beginning.
                While a later stage such as `shuffle` holds items of one, it can only be given a
                weight of 0. A list is matched by position, and a swap within it is not noticed.
            weights: Their relative chances, as a list or a dict in the same way; equal by default.
                An input with weight 0 is never read. A schedule is a function that gives them from
                the number of items picked so far in this epoch, so put `repeat` on the inputs. They
                may change on resume, but a schedule must not change for items that are read again.
            seed: Sets the picks, with the epoch.
            stop: Whether to end when a pick finds the `"first"` input empty, or `"all"` of them.
        """
        _checks.one_of("stop", stop, "first", "all")
        if isinstance(pipelines, Mapping) and not all(isinstance(x, str) for x in pipelines):
            raise TypeError(f"The names of inputs must be strings, not {list(pipelines)!r}.")
        inputs, epochs = _inputs("mix", pipelines)
        return _pipeline(mixing.mix(inputs, weights, _checks.seed(seed), stop), epochs)

    @staticmethod
    def concat(pipelines: Sequence["Pipeline[U]"]) -> "Pipeline[U]":
        """Gives the items of `pipelines`, one after another. The result counts its own epochs.

        Examples:
            >>> list(prefetch.Pipeline.concat([prefetch.Pipeline("ab"), prefetch.Pipeline("c")]))
            ['a', 'b', 'c']

        Each input is read in the stream's epoch, and is opened when the one before it has ended.
        """
        inputs, epochs = _inputs("concat", pipelines)
        return _pipeline(joining.concat(list(inputs.values())), epochs)

    @staticmethod
    def zip(
        pipelines: Sequence["Pipeline[Any]"], *, strict: bool = True
    ) -> "Pipeline[tuple[Any, ...]]":
        """Gives a tuple with one item from each of `pipelines`. The result counts its own epochs.

        Examples:
            >>> list(prefetch.Pipeline.zip([prefetch.Pipeline("ab"), prefetch.Pipeline([1, 2])]))
            [('a', 1), ('b', 2)]

        Args:
            pipelines: The inputs. Each keeps its own epoch and position.
            strict: Whether unequal lengths are an error. If not, it ends with the shortest.
        """
        inputs, epochs = _inputs("zip", pipelines)
        return _pipeline(joining.zipped(list(inputs.values()), bool(strict)), epochs)

    @staticmethod
    def from_shards(
        build: Callable[[Hosts], "Pipeline[U]"], num_shards: int, *, hosts: Hosts | None = None
    ) -> "Pipeline[U]":
        """Reads this host's share of `num_shards` virtual shards, one item from each in turn.

        Examples:
            >>> def build(shard):
            ...     return prefetch.Pipeline(range(8)).for_host(shard)
            >>> list(prefetch.Pipeline.from_shards(build, 4, hosts=prefetch.Hosts(1, 2)))
            [2, 3, 6, 7]

        Each shard has its own position. So a state from `gather_state` resumes on any number of
        hosts that divides `num_shards`, if every stage that holds items, such as `shuffle` or
        `pack`, is inside `build`. If a host's batch size is a multiple of its number of shards,
        each global batch has the same examples on any number of hosts, until a shard ends.

        Args:
            build: Takes `Hosts(index, num_shards)`, and returns the pipeline of that shard. It is
                called now, once for each of this host's shards. A shard that ends drops out.
            num_shards: It cannot change on resume.
            hosts: Which equal, contiguous share of the shards to read. By default, all.
        """
        _checks.function("build", build)
        num_shards = _checks.integer("num_shards", num_shards, 1)
        if not isinstance(hosts, Hosts | None):
            raise TypeError(f"hosts must be a prefetch.Hosts, not {hosts!r}.")
        built = {}
        for index in joining.own_shards(num_shards, hosts):
            with FunctionCall():
                built[index] = build(Hosts(index, num_shards))
        inputs, epochs = _inputs("from_shards", built)
        return _pipeline(joining.from_shards(inputs, num_shards, hosts), epochs)

    def pad_and_mask(
        self, batch_size: int | Sequence[int], *, mask_key: Hashable = None, fill: padding.Fill = 0
    ) -> "Pipeline[Batch]":
        """Applies `prefetch.pad_and_mask` to each batch."""
        sizes = _checks.integers("batch_size", batch_size)
        padding.check_fill(fill)
        return self._with(placing.padded(self._stage, sizes, mask_key, fill))

    def shard(self, devices: Devices = None, *, axis: int = 0) -> "Pipeline[Batch]":
        """Applies `prefetch.shard` to each batch. After `stack`, pass `axis=1`."""
        count = None if devices is None else device_count(devices)
        return self._with(placing.sharded(self._stage, count, _checks.integer("axis", axis)))

    def prefetch(self, size: int = 5, *, timeout: float | None = None) -> "Pipeline[T_co]":
        """Runs everything before it on a background thread.

        Args:
            size: The most items to read ahead, the one being made included.
            timeout: Seconds to wait for an item before raising `TimeoutError`.
        """
        size = _checks.integer("size", size, 1)
        return self._with(flow.buffer(self._stage, "prefetch", size, _checks.timeout(timeout)))

    def prefetch_to_device(
        self,
        size: int = 2,
        devices: Devices = None,
        *,
        sharding: object = None,
        timeout: float | None = None,
        copy: bool = True,
        batch_axis: int | None = None,
        on_host: Keys = (),
    ) -> "Pipeline[Batch]":
        """Runs everything before it, and `prefetch.to_device`, on a background thread.

        Args:
            size: The most batches to place ahead. 0 places each on demand, with no thread.
            devices: As in `to_device`.
            sharding: As in `to_device`. A `PartitionSpec` is on the mesh that is set when the
                stream is made or, if none is, on the one that is set now.
            timeout: Seconds to wait for a batch before raising `TimeoutError`.
            copy: False promises that nothing ever changes a batch once it has been handed over,
                and skips the private copy unless a device's part of a large array is not dense. On
                CPU the placed array may then be the very same memory. On a GPU it goes from memory
                that is not pinned, which can be slower.
            batch_axis: The axis along which hosts hold different rows: 0, or 1 after `stack`. Pass
                it if your own code moves the rows, or `stack` is inside a pipeline's function.
            on_host: As in `to_device`.
        """
        placement_by_axis = partial(Placement, devices, sharding, PMAP_AXIS, on_host=on_host)
        return placed(self, placement_by_axis, batch_axis, size, timeout, copy)

    def sync_hosts(self, on_end: Literal["pad", "stop"] = "pad") -> "Pipeline[T_co]":
        """Makes all hosts take the same number of steps. It must come after every buffer.

        Each step costs one small collective, on the caller's thread. If one host's input fails
        or differs in shape, every host gets an error.

        It also checks that an earlier `for_host` splits the same sequence on every host, in each
        epoch that it sees from the start, and raises if not. It compares up to 100,000 file names,
        strings or integers, and up to 256 other items. Of a dataset that is read by index, it
        compares only the length.

        Args:
            on_end: `"pad"` gives fully masked batches to a host that has finished, or has no data.
                They are copies of one of its own batches or else of another host's, which must be
                picklable. `"stop"` ends all hosts with the shortest, and raises if one is empty.
        """
        _checks.one_of("on_end", on_end, "pad", "stop")
        return self._with(sync.sync_hosts(self._stage, on_end))

    def iterate(
        self,
        state: Mapping[str, Any] | str | bytes | None = None,
        *,
        epoch: int | None = None,
        strict: bool = True,
    ) -> Stream[T_co]:
        """Makes a stream: of the next epoch, of `epoch`, or from a saved `state` on.

        A state may also be given as its JSON text, or with the lists that a checkpoint library has
        turned into dicts or arrays. Later streams count their epochs on from this one.

        A resume compares the source's first items with those of the saved stream, and raises
        `ValueError` if they differ. `strict=False` goes on by position, for a source that has a
        fixed order but random augmentation of its own.

        Raises:
            ValueError: If `state` is damaged, from another pipeline or from a newer format.
        """
        if state is not None and epoch is not None:
            raise ValueError("Pass a state or an epoch, not both: a state holds its epoch.")
        epoch = _checks.optional_integer("epoch", epoch)
        return Stream(self._stage, self._epochs, state, epoch, bool(strict))

    def __iter__(self) -> Stream[T_co]:
        return self.iterate()

    def __len__(self) -> int:
        """The number of items in one stream, where that is known."""
        return known_length(self._stage.output.length())

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._stage}>"

    def _with(self, stage: Stage[U]) -> "Pipeline[U]":
        return _pipeline(stage, self._epochs)


def placed(
    upstream: Pipeline[Batch],
    placement_by_axis: Callable[..., Placement],
    batch_axis: int | None,
    size: int,
    timeout: object,
    copy: bool,
) -> Pipeline[Batch]:
    size = _checks.integer("size", size)
    last = stage_of(upstream)
    axis = last.output.batch_axis if batch_axis is None else batch_axis
    stage = placing.place(last, placement_by_axis(batch_axis=axis), size, copy)
    if size:
        stage = flow.buffer(stage, "prefetch_to_device", size, _checks.timeout(timeout))
    elif timeout is not None:
        raise ValueError("A timeout needs a thread to wait for. Use a size of 1 or more.")
    return _pipeline(stage, epochs_of(upstream))


def _map_options(
    method: str, fn: object, pool: WorkerOptions, max_errors: int, name: str | None
) -> maps.MapOptions:
    _checks.function("fn", fn)
    name = name or f"{method}({name_of(fn)})"
    return maps.MapOptions(name, pool, _checks.integer("max_errors", max_errors))


def _inputs(name: str, pipelines: Iterable[Any]) -> tuple[dict[Any, Stage[Any]], Epochs]:
    """Each pipeline's last stage, by its key or index, and an epoch count for the result."""
    if isinstance(pipelines, Pipeline) or not pipelines:
        raise ValueError(f"{name} needs a list of one or more pipelines.")
    keyed = pipelines.items() if isinstance(pipelines, Mapping) else enumerate(pipelines)
    given = {key: Pipeline(each) for key, each in keyed}
    epochs = Epochs([(stage_of(each), epochs_of(each)) for each in given.values()])
    return {key: stage_of(each) for key, each in given.items()}, epochs


def _pipeline(stage: Stage[U], epochs: Epochs) -> Pipeline[U]:
    pipeline: Pipeline[U] = object.__new__(Pipeline)
    assemble(pipeline, stage, epochs)
    return pipeline
