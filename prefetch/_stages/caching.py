"""Keeps one whole pass in memory, and serves later passes from it."""

import copy
import dataclasses
import sys
import warnings
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from prefetch._batch.copies import copy_arrays
from prefetch._batch.leaves import Skipped, map_leaves
from prefetch._core.cursor import Cursor, Pairs, epoch_of, pop, start_of
from prefetch._core.traits import ENDLESS, Execution, Setting, resumable
from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Stage
from prefetch._stages.window import Held, ReplayWindow, saved_counts

T = TypeVar("T")


class _Pass(NamedTuple, Generic[T]):
    """The items of one epoch, each with the entry that resumes after it."""

    epoch: int
    items: list[tuple[T, Any]]


class _Store(Generic[T]):
    whole: _Pass[T] | None = None

    def epoch(self) -> int | None:
        return None if self.whole is None else self.whole.epoch


def cache(upstream: Stage[T], max_bytes: int | None) -> Stage[T]:
    _check(upstream)
    store: _Store[T] = _Store()

    def run(scope: Scope, cursor: Cursor) -> Pairs[T]:
        epoch = epoch_of(cursor)
        _, entry = pop(cursor, None)
        # A resumed run must have the pass that the saved run had, whichever epoch that was.
        wanted = scope.history().setting
        if scope.place.nesting:  # No state says which epoch each opened pipeline's cache is of.
            wanted = 0
        done = 0
        if entry is not None:
            wanted, done = saved_counts(entry)
        whole = store.whole
        if whole is not None and wanted in (None, whole.epoch):
            return ((_copy(item), (epoch, entry)) for item, entry in whole.items[done:])
        if entry is None and wanted is not None:
            cursor = start_of(wanted)
        return fill(ReplayWindow(scope, cursor), epoch)

    def fill(window: ReplayWindow[T], epoch: int) -> Pairs[T]:
        items: list[tuple[T, Any]] = []
        size = 0
        first: Held[T] | None = None
        for segment in window.segments():
            for held in segment:
                first = first or held
                item = held[2]
                if max_bytes is not None:
                    size += _size_of(item)
                    _check_size(size, max_bytes, len(items))
                entry = window.cursor(first, None)[1]
                items.append((_copy(item), entry))
                if window.read > window.read_at_save:
                    yield item, (epoch, entry)
        store.whole = _Pass(window.epoch, items)

    setting = Setting(store.epoch, lambda _: "", is_epoch=True)
    order = resumable("cache", replays=True, setting=setting)
    output = dataclasses.replace(upstream.output.regrouped(), length=upstream.output.length)
    execution = Execution(runs_user_code=False)
    return upstream.then("cache", run, order=order, execution=execution, output=output)


def _check(upstream: Stage[Any]) -> None:
    if upstream.output.repeats == ENDLESS:
        raise ValueError("cache would never see the end of an endless repeat. Put it before that.")
    random = [stage.order.draws for stage in upstream.walk() if stage.order.draws]
    if random:
        warnings.warn(
            f"cache comes after {random[0]}, so it freezes the random draws, and every epoch will "
            "be the same. Put the cache first, and the random stages after it.",
            RuntimeWarning,
            stacklevel=4,
        )


def _copy(item: T) -> T:
    return map_leaves(_copy_leaf, item)  # type: ignore[no-any-return]


def _copy_leaf(leaf: object) -> object:
    copied = copy_arrays(leaf)
    if not _may_share_parts(leaf, copied):
        return copied
    try:
        return copy.deepcopy(leaf)
    except (TypeError, copy.Error):  # It holds a lock or a file.
        return copied


def _may_share_parts(leaf: object, copied: object) -> bool:
    if isinstance(leaf, np.ndarray):
        return bool(leaf.dtype.hasobject)
    if isinstance(leaf, list):
        return isinstance(leaf, Skipped)
    return copied is leaf or hasattr(leaf, "__dict__")


def _size_of(item: object) -> int:
    sizes: list[int] = []
    map_leaves(lambda leaf: sizes.append(_size_of_leaf(leaf)), item)
    return sum(sizes)


def _size_of_leaf(leaf: object, levels: int = 2) -> int:
    if isinstance(leaf, list | tuple):
        return sys.getsizeof(leaf) + sum(_size_of_leaf(each, levels) for each in leaf)
    if hasattr(leaf, "nbytes"):
        return int(leaf.nbytes)
    if hasattr(leaf, "__array_interface__"):  # A PIL image, whose pixels Python does not count.
        return np.asarray(leaf).nbytes
    attributes = getattr(leaf, "__dict__", {}).values() if levels else ()
    return sys.getsizeof(leaf) + sum(_size_of_leaf(each, levels - 1) for each in attributes)


def _check_size(size: int, max_bytes: int, index: int) -> None:
    if size > max_bytes:
        raise ValueError(
            f"With item {index}, the cache would hold {size:,} bytes, more than "
            f"max_bytes={max_bytes:,}. Raise max_bytes, cache earlier while the items are smaller, "
            "or remove the cache."
        )
