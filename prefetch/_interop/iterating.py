"""How the user's iterables and datasets are read: by index, or by iteration."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

IN_MEMORY = (list, tuple, range, np.ndarray)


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
