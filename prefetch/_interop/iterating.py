"""The habits of the user's iterables: being read by index, and having an epoch of their own."""

import contextlib
import inspect
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

IN_MEMORY = (list, tuple, range, np.ndarray)


_ATTRIBUTES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")


def has_records(thing: object) -> bool:
    """Whether it has a length and can be indexed, in whatever order it is iterated."""
    return hasattr(type(thing), "__getitem__") and hasattr(type(thing), "__len__")


def is_indexed(iterable: object) -> bool:
    """Whether item `i` of `iterable` is sure to be `iterable[i]`."""
    if type(iterable) in IN_MEMORY or isinstance(iterable, np.memmap):
        return True
    own_iter = getattr(type(iterable), "__iter__", None)
    is_hugging_faces = getattr(own_iter, "__module__", None) == "datasets.arrow_dataset"
    return _is_read_by_index(iterable) or (is_hugging_faces and has_records(iterable))


def iterate(iterable: Any) -> Iterator[Any]:
    if _is_read_by_index(iterable):
        return by_index(iterable, range(len(iterable)))
    return iter(iterable)  # type: ignore[no-any-return]


def by_index(dataset: Any, indices: Iterable[int]) -> Iterator[Any]:
    """Unlike `iter(dataset)`, this does not take a record's `IndexError` for the end."""
    if type(dataset) in IN_MEMORY:
        return map(dataset.__getitem__, indices)
    return (dataset[index] for index in indices)


def close(iterable: Any, iterator: Any = None) -> None:
    """Closes whichever of the two can be."""
    if callable(getattr(iterator, "close", None)):
        iterator.close()
    if iterable is not iterator and callable(getattr(iterable, "close", None)):
        iterable.close()


def _is_read_by_index(iterable: object) -> bool:
    has_own_iter = getattr(type(iterable), "__iter__", Sequence.__iter__) is not Sequence.__iter__
    return has_records(iterable) and not has_own_iter


class MadeOfDatasets:
    """A dataset whose epoch is that of the datasets which it reads."""

    def _parts(self) -> list[Any]:
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Calls the `set_epoch` of each dataset within that has one."""
        self._passed_on = epoch  # By which a call is seen, if the parts hide their epoch.
        for part in self._parts():
            if takes_epoch(part):
                part.set_epoch(epoch)


def _parts_with_epoch(thing: Any) -> list[Any] | None:
    """None unless all that its `set_epoch` does is to pass the call on."""
    if getattr(type(thing), "set_epoch", None) is not MadeOfDatasets.set_epoch:
        return None
    return [part for part in thing._parts() if takes_epoch(part)]


def takes_epoch(thing: object) -> bool:
    """Whether it has a `set_epoch` that needs nothing but the epoch."""
    method = getattr(thing, "set_epoch", None)
    if not callable(method) or _parts_with_epoch(thing) == []:
        return False
    try:
        inspect.signature(method).bind(0)
    except TypeError:
        return False
    except ValueError:  # A compiled method may not say what it takes.
        pass
    return True


def shown_epoch(thing: object) -> int | None:
    if parts := _parts_with_epoch(thing):
        epochs = set(map(shown_epoch, parts))
        return epochs.pop() if len(epochs) == 1 else None
    for name in _ATTRIBUTES:
        with contextlib.suppress(AttributeError, TypeError):
            value = getattr(thing, name)
            return 0 if value is None else max(0, operator.index(value))
    return None


def check_indexable(dataset: object) -> None:
    """Fails for a pandas or pyarrow table."""
    kind = type(dataset)
    is_pandas = hasattr(kind, "iloc") and hasattr(kind, "itertuples")
    if is_pandas or hasattr(kind, "itercolumns"):
        raise TypeError(
            f"Indexing a {kind.__name__} gives its columns, not its rows. Pass "
            "ArrayDataset.from_table(table)."
        )


def check_record(dataset: object, example: object, index: object) -> None:
    """Fails for the None with which a grain dataset marks a record that it has filtered out."""
    if example is None and hasattr(dataset, "to_iter_dataset"):
        raise ValueError(
            f"The record at index {index!r} is None, as a grain dataset gives for one that it has "
            "filtered out. Read it with Pipeline(dataset.to_iter_dataset()).batch(size), or "
            "filter the data before it is indexed."
        )
