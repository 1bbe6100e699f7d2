"""Brings the real rows of every host to all of them."""

import itertools
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from prefetch._batch import tree
from prefetch._batch.leaves import Leaf
from prefetch._batch.unpadding import RealRows, has_examples, unpad
from prefetch._devices import agreement
from prefetch._interop.lazy_jax import is_key, spans_hosts, through_key_data, without_mesh
from prefetch._types import AnyArray, Array, Batch, Mask, Path

_ROWS_OF_A_HOST = 2**40  # More than any batch has.


def gather_rows(tree: Batch, mask: Mask) -> Batch:
    """Gives every host all the real rows, in the order of the global batch, host fields included.

    Examples:
        >>> outputs = {"y": np.array([7, 8, 0]), "name": ["a", "b"]}
        >>> prefetch.gather_rows(outputs, np.array([1, 1, 0]))
        {'y': array([7, 8]), 'name': ['a', 'b']}

    It is a collective: every host must call it, from the thread that runs the step. If it fails on
    one host, it fails on all. On a single host it is `unpad`.

    Args:
        tree: Global arrays, and this host's own arrays and lists, with a row for each of the
            mask's. Its own are pickled, so they keep their dtypes. A scalar stays this host's.
        mask: As in `unpad`. Rows that several hosts hold come once. If neither it nor any array
            spans hosts, as under `pmap`, the hosts' rows follow in the order of their processes.
    """
    if jax.process_count() == 1:
        return unpad(tree, mask)
    with without_mesh(), jax.transfer_guard("allow"):
        return _gather(tree, mask)


def _gather(outputs: Batch, mask: AnyArray) -> Batch:
    rows: RealRows
    own: dict[Path, Any] = {}

    def own_part() -> tuple[list[str], Array, dict[Path, Any]]:
        nonlocal rows
        rows = RealRows(outputs, mask)
        for path, field in rows.arrays.fields.items():
            if (kept := _own_rows(rows, path, field)) is not None:
                own[path] = kept
        names = sorted(tree.describe(x) + "*" * (x in own) for x in rows.arrays.fields)
        return names, _positions(rows), own

    names, positions, parts = zip(*agreement.gather("gather_rows", own_part))
    if any(each != names[0] for each in names):
        raise ValueError("The hosts gave gather_rows different fields. Pass the same on each.")
    wanted, order = np.unique(np.concatenate(positions), return_index=True)

    def gathered(path: Path, field: Any) -> Any:
        def rows_of(array: AnyArray) -> Any:
            if path in own:
                return _joined([part[path] for part in parts], order)
            whole = multihost_utils.process_allgather(array, tiled=True)
            return whole[np.unravel_index(wanted, rows.shape)]

        if isinstance(field, Leaf):
            return through_key_data(rows_of, field.array)
        return rows_of(field) if path in own else field

    # In one order on every host, whatever that of their keys.
    fields = rows.arrays.fields
    done = {path: gathered(path, fields[path]) for path in sorted(fields, key=tree.describe)}
    return rows.arrays.rebuild(done[path] for path in fields)


def _own_rows(rows: RealRows, path: Path, field: Any) -> Any:
    """The real rows that this host must send. None for a global array, or a field without rows."""
    if not isinstance(field, Leaf):
        return rows.of_field(path, field) if has_examples(field) else None
    rows.check_shape(field)
    data = jax.random.key_data(field.array) if is_key(field.array) else field.array
    return None if spans_hosts(data) else rows.own_rows(data, field.name)[rows.keep]


def _positions(rows: RealRows) -> Array:
    """The positions of this host's real rows in the global batch."""
    if rows.region is None:
        return np.flatnonzero(rows.keep) + jax.process_index() * _ROWS_OF_A_HOST
    positions: Array = np.ravel_multi_index(np.ix_(*rows.region), rows.shape)[rows.keep]
    return positions


def _joined(parts: list[Any], order: Array) -> Any:
    if not isinstance(parts[0], list | tuple):
        return np.concatenate(parts)[order]
    entries = list(itertools.chain(*parts))
    kind = tuple if isinstance(parts[0], tuple) else list
    return kind(entries[i] for i in order)
