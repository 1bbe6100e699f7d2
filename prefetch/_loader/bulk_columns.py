"""For a `__getitems__` that returns a column for each field, rather than a list of examples."""

from collections.abc import Mapping
from typing import Any


def has_rows(columns: object, count: int) -> bool:
    """Whether `columns` is a mapping or tuple of columns of that length, however nested."""
    if isinstance(columns, Mapping):
        columns = tuple(columns.values())
    if not isinstance(columns, tuple) or not columns:
        return False
    return all(_is_column(each, count) for each in columns)


def are_columns_by_type(square: tuple[Any, ...]) -> bool | None:
    """A column has one type throughout, and examples are like each other. None if both hold."""
    if hasattr(square, "_fields"):
        return True
    types = [[_type_of(_cell(part, i)) for i in range(len(square))] for part in square]
    parts_are_even = all(part == part[:1] * len(part) for part in types)
    parts_are_alike = all(part == types[0] for part in types)
    return None if parts_are_even == parts_are_alike else parts_are_even


def row_of(columns: Any, row: int) -> Any:
    if isinstance(columns, Mapping):
        return {key: _cell(column, row) for key, column in columns.items()}
    cells = [_cell(column, row) for column in columns]
    return columns._make(cells) if hasattr(columns, "_make") else tuple(cells)


def _is_column(value: Any, count: int) -> bool:
    if isinstance(value, Mapping):
        return has_rows(value, count)
    is_array = len(getattr(value, "shape", ())) > 0
    return (is_array or isinstance(value, list | tuple)) and len(value) == count


def _cell(column: Any, row: int) -> Any:
    return row_of(column, row) if isinstance(column, Mapping) else column[row]


def _type_of(cell: object) -> tuple[object, ...]:
    return type(cell), str(getattr(cell, "dtype", "")), len(getattr(cell, "shape", ()))
