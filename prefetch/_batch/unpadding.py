"""Takes the real rows out of a batch, or out of this host's part of one."""

from typing import Any

import numpy as np

from prefetch._batch import host_fields, marks, tree
from prefetch._batch.leaves import Arrays, Leaf, Stacked, is_column, is_joined
from prefetch._interop.lazy_jax import spans_hosts, through_key_data
from prefetch._types import AnyArray, Array, Batch, Mask, Path, Shape

Region = list[Array]  # Along each axis, the positions that this host holds.


def unpad(outputs: Batch, mask: Mask) -> Batch:
    """Keeps the rows of `outputs` whose mask is not zero, as NumPy arrays.

    Examples:
        >>> prefetch.unpad(np.array([[7, 8], [9, 0]]), np.array([[1, 1], [1, 0]]))
        array([7, 8, 9])

    With a mask that spans hosts it gives this host's rows, which match its host fields, and takes
    no collective. Do not all-gather first: for the rows of every host, use `gather_rows`.

    Args:
        outputs: Arrays whose leading axes are those of the mask. A list beside them, such as
            one of names, loses the same rows, and needs an entry for each row, padding aside.
            Only its length is checked.
        mask: A row mask (not weights) of shape `(B,)`, or `(D, B/D)` from `pmap`.
    """
    rows = RealRows(outputs, mask)
    fields = rows.arrays.fields.items()
    return rows.arrays.rebuild(
        x if type(x) is list and not x else rows.of_field(path, x) for path, x in fields
    )


class RealRows:
    """This host's rows of a batch, and which of them are real.

    Attributes:
        keep: This host's part of the mask, as bools.
        shape: The shape of the global mask.
        region: Where this host's part lies in the global mask. None if no array spans hosts.
    """

    def __init__(self, outputs: Batch, mask: AnyArray) -> None:
        self.region: Region | None = None
        self.shape: Shape = np.shape(mask)
        if len(self.shape) not in (1, 2):
            raise ValueError(
                f"mask has shape {self.shape}. Pass a row mask, (B,) or (D, B/D). For a stack that "
                "has been sharded on axis 1, pass one batch at a time: x[:, i] of each array."
            )
        self._is_row_mask = getattr(mask, "dtype", None) == np.float32 and not is_joined(mask)
        if np.ma.is_masked(mask):
            raise ValueError("mask has masked entries. To drop their rows, pass mask.filled(0).")
        if spans_hosts(mask):
            mask, self.region = own_part(mask)
        self.keep = np.asarray(mask) != 0
        self.count = int(np.count_nonzero(self.keep))
        self.arrays = Arrays(outputs, "outputs", is_field=_is_field)
        spanning = [leaf for leaf in self.arrays.leaves if spans_hosts(leaf.array)]
        if spanning and self.region is None:  # The mask has stayed on the host.
            model = next((leaf for leaf in spanning if _is_split(leaf.array)), spanning[0])
            self.region = _region_of(model.array)[: self.keep.ndim]
            self.shape = model.array.shape[: self.keep.ndim]
            if tuple(map(len, self.region)) != self.keep.shape:
                raise ValueError(
                    f"{model.name} spans hosts, and the mask does not have this host's rows of "
                    "it. Pass the mask as it was placed, with the outputs of the same batch."
                )

    def of_field(self, path: Path, field: Any) -> Any:
        if isinstance(field, Leaf):
            self.check_shape(field)
            return through_key_data(lambda x: self.own_rows(x, field.name)[self.keep], field.array)
        if not has_examples(field):
            return field
        kept = host_fields.keep_host_rows(field, self.keep)
        if len(kept) != self.count:
            raise ValueError(
                f"{tree.describe(path, 'outputs')} has {len(field)} entries, but the mask has "
                f"{self.keep.size} rows ({self.count} real). If it has no entry for each row, "
                "leave it out. On several hosts, pass the outputs and the mask as they are, not "
                "all-gathered, to unpad or gather_rows."
            )
        return kept

    def check_shape(self, leaf: Leaf) -> None:
        if self._is_row_mask and (is_joined(leaf.array) or marks.of(leaf.array).is_joined):
            raise ValueError(
                f"{leaf.name} was joined by Concat, so its entries are not the rows of this mask. "
                "Leave it out of outputs. Its segment ids tell its real entries from its padding."
            )
        allowed = [self.shape] if spans_hosts(leaf.array) else [self.shape, self.keep.shape]
        if leaf.array.shape[: self.keep.ndim] not in allowed:
            raise ValueError(
                f"{leaf.name} has shape {leaf.array.shape}, which does not start with the mask's "
                f"{self.shape}. Pass only per-example outputs, with the mask of the same batch."
            )

    def own_rows(self, array: AnyArray, name: str) -> AnyArray:
        if self.region is None or array.shape[: self.keep.ndim] != self.shape:
            return np.asarray(array)
        if not spans_hosts(array):
            return np.asarray(array)[np.ix_(*self.region)]
        part, held = own_part(array)
        has_whole_rows = part.shape[self.keep.ndim :] == array.shape[self.keep.ndim :]
        pairs = list(zip(held, self.region))
        if not has_whole_rows or not all(np.isin(wanted, own).all() for own, wanted in pairs):
            raise ValueError(
                f"Other hosts hold parts of this host's rows of {name}. Give it the mask's "
                "sharding, with out_shardings in jit. For the rows of every host, use gather_rows."
            )
        return part[np.ix_(*(own.searchsorted(wanted) for own, wanted in pairs))]


def _is_field(value: object) -> bool:
    return is_column(value) or host_fields.has_host_rows(value)


def has_examples(field: Any) -> bool:
    """Whether a host field may have an entry for each example. Looks into a stack's batches."""
    if isinstance(field, Stacked):
        return any(map(has_examples, field))
    return host_fields.has_host_rows(field)


def own_part(array: AnyArray) -> tuple[Array, Region]:
    """This host's part of a global array, and where that part lies."""
    region = _region_of(array)
    part = np.empty(tuple(map(len, region)), array.dtype)
    shards = {corner_of(shard.index): shard for shard in array.addressable_shards}
    if sum(shard.data.size for shard in shards.values()) != part.size:
        raise ValueError(f"On {array.sharding}, a host holds no whole rows. Use another mesh.")
    for corner, shard in shards.items():
        starts = map(np.searchsorted, region, corner)
        part[tuple(slice(i, i + n) for i, n in zip(starts, shard.data.shape))] = shard.data
    return part, region


def _is_split(array: AnyArray) -> bool:
    return any(len(held) < length for held, length in zip(_region_of(array), array.shape))


def _region_of(array: AnyArray) -> Region:
    held = [np.zeros(length, bool) for length in array.shape]
    for index in array.sharding.addressable_devices_indices_map(array.shape).values():
        for axis, span in zip(held, index):
            axis[span] = True
    return list(map(np.flatnonzero, held))


def corner_of(index: Any) -> tuple[int, ...]:
    """Where a shard starts in its global array."""
    return tuple(span.start or 0 for span in index)
