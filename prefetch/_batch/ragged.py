"""`Pad` and `Concat`: two ways to put arrays of different lengths in one batch."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, cast

import numpy as np

from prefetch import _checks
from prefetch._batch import marks
from prefetch._batch.leaves import NUMBERS, Ragged, check_beside_floats
from prefetch._batch.padding import filled
from prefetch._memory.memory import Memory
from prefetch._types import Array, DType, Shape


@dataclasses.dataclass(frozen=True)
class Pad:
    """Tells `Collate` to pad a field, and to add `<key>_length`.

    Examples:
        >>> prefetch.Collate({"x": prefetch.Pad([4, 8])})([{"x": [1, 2, 3]}, {"x": [4]}])
        {'x': array([[1, 2, 3, 0],
               [4, 0, 0, 0]]), 'x_length': array([3, 1], dtype=int32)}

    `[]` has no dtype and no further axes, so a batch of nothing else takes those of the field's
    previous batch. Before there is one it is int64, and a later batch that differs raises.

    Attributes:
        sizes: Each axis is padded to the smallest of these that fits, so a step compiles once
            per size. By default it is padded to the longest example.
        axes: The axes of one example to pad. With several, `<key>_length` has a column for each.
        fill: The value of the padding.
        mask: Whether to add a bool `<key>_mask`, over the batch axis and `axes`.
        truncate: Whether to cut an example that is longer than the largest size, rather than raise.
            Its end is cut, whatever the `side`.
        side: `"left"` pads at the start of each of `axes`, as a decoder's prompts need. The mask
            follows.
    """

    sizes: int | Sequence[int] | None = None
    _: dataclasses.KW_ONLY
    axes: int | Sequence[int] = (0,)
    fill: complex = 0
    mask: bool = False
    truncate: bool = False
    side: Literal["right", "left"] = "right"

    def __post_init__(self) -> None:
        _check_options(self)
        object.__setattr__(self, "axes", _checks.integers("axes", self.axes, None))
        _checks.one_of("side", self.side, "right", "left")
        if self.truncate and self.sizes is None:
            raise ValueError("truncate=True needs sizes, to know where to cut.")


@dataclasses.dataclass(frozen=True)
class Concat:
    """Tells `Collate` to join a field along axis 0, and to add `<key>_length`.

    Examples:
        >>> batch = prefetch.Collate({"x": prefetch.Concat([4])})([{"x": [1, 2]}, {"x": [3]}])
        >>> batch["x"].tolist(), batch["x_segment_ids"].tolist()
        ([1, 2, 3, 0], [0, 0, 1, 2])

    The field is a subclass of `np.ndarray` that remembers its groups, so that `shard` can refuse
    another number of devices. Pickling keeps that, and `np.asarray` makes it forget. Its rows are
    not examples, so fill a short batch with `pad_last=True`, not `pad_and_mask`.

    Attributes:
        sizes: The result is padded to the smallest of these that fits, and gains
            `<key>_segment_ids`: each row's example, and on padding the number of examples,
            which `jax.ops.segment_sum` drops. The padding rows of `pad_last` add no entries.
        groups: The number of blocks to make, one for each device. Each is padded to the same
            one of `sizes` (or to the longest) and has its own ids from 0.
        fill: The value of the padding.
    """

    sizes: int | Sequence[int] | None = None
    _: dataclasses.KW_ONLY
    groups: int = 1
    fill: complex = 0

    def __post_init__(self) -> None:
        _check_options(self)
        _checks.integer("groups", self.groups, 1)


def sizes_of(mode: Pad | Concat) -> tuple[int, ...]:
    return cast(Shape, mode.sizes or ())


def pad(mode: Pad, name: str, arrays: list[Array], memory: Memory) -> dict[str, Array]:
    """The padded field, its lengths and its mask, by the suffix of their keys."""
    arrays, axes, dtype = _aligned(name, arrays, cast(Shape, mode.axes))
    sizes = sizes_of(mode)
    shape = list(arrays[0].shape)
    lengths = np.array([array.shape for array in arrays], np.int32)[:, axes]
    if mode.truncate:
        lengths = np.minimum(lengths, min(sizes[-1], int(lengths.max())))
    for axis, column in zip(axes, lengths.T):
        what = f"{name} in example {column.argmax()}"
        shape[axis] = _fit(what, int(column.max()), sizes, "or pass truncate=True")
    padded = filled(name, (len(arrays), *shape), dtype, mode.fill, memory)
    for row, array in zip(padded, arrays):
        kept = array[tuple(map(slice, shape))] if mode.truncate else array
        row[_region(mode, kept.shape)] = kept
    length = marks.put_on_owner(lengths[:, 0] if len(axes) == 1 else lengths, marks.ZERO_ON_PADDING)
    fields = {"": padded, "_length": length}
    if mode.mask:
        mask = np.zeros((len(arrays), *(shape[axis] for axis in axes)), bool)
        fields["_mask"] = marks.put(mask, marks.ZERO_ON_PADDING)
        for row, extent in zip(mask, lengths.tolist()):
            row[_region(mode, extent)] = True
    return fields


def _region(mode: Pad, lengths: Sequence[int]) -> tuple[slice, ...]:
    """Where data of these lengths lies in a padded row."""
    if mode.side == "left":
        return tuple(slice(-n, None) if n else slice(0) for n in lengths)
    return tuple(map(slice, lengths))


def concat(mode: Concat, name: str, arrays: list[Array], memory: Memory) -> dict[str, Array]:
    """The joined field, its lengths and its segment ids, by the suffix of their keys."""
    arrays, _, dtype = _aligned(name, arrays, (0,))
    each, left_over = divmod(len(arrays), mode.groups)
    if left_over:
        raise ValueError(
            f"{name} has {len(arrays)} examples, which do not make {mode.groups} equal groups. "
            f"Use a batch size that {mode.groups} divides, with pad_last=True or drop_last=True."
        )
    lengths = np.array([len(array) for array in arrays], np.int32).reshape(mode.groups, each)
    totals = lengths.sum(axis=1)
    first = int(totals.argmax()) * each
    what = f"{name} in examples {first} to {first + each - 1} together"
    size = _fit(what, int(totals.max()), sizes_of(mode), "or use a smaller batch")
    joined = filled(name, (mode.groups, size, *arrays[0].shape[1:]), dtype, mode.fill, memory)
    for group, total in enumerate(totals):
        members = arrays[group * each : (group + 1) * each]
        np.concatenate(members, out=joined[group, :total], casting="unsafe")
    fields = {"": _ragged(joined), "_length": marks.put(lengths.flatten(), marks.ZERO_ON_PADDING)}
    if mode.sizes is not None or mode.groups > 1:
        counts = np.column_stack([lengths, size - totals])  # Padding is one more segment.
        ids = [np.repeat(np.arange(each + 1, dtype=np.int32), row) for row in counts]
        fields["_segment_ids"] = _ragged(np.stack(ids), padding=each)
    return fields


def common_dtype(name: str, arrays: list[Array]) -> DType:
    """The dtype that holds every example. Empty arrays are ignored, since `[]` has no dtype."""
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(each.kind in "biu" for each in dtypes):
        raise ValueError(
            f"{name} is uint64 in some examples and signed in others, and no integer type holds "
            "both. Give it one dtype."
        )
    if len(dtypes) > 1 and dtype.kind in "fc":
        integers = [np.asarray(x) for x in arrays if x.size and x.dtype.kind in "iu"]
        check_beside_floats(name, [int(end) for x in integers for end in (x.min(), x.max())])
    return dtype


def padding_advice(arrays: list[Array], template: str, padded: Sequence[int] = ()) -> str:
    """Names the mode that pads these arrays to one shape, in the code that `template` gives."""
    shapes = {array.shape for array in arrays if array.shape != (0,)}
    if len(set(map(len, shapes))) > 1 or () in shapes:
        return "Give it the same number of axes in every example, as with np.atleast_1d or reshape."
    varying = [axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1]
    axes = tuple(sorted({*varying, *padded}))
    mode = "'pad'" if axes in ((), (0,)) else f"Pad(axes={axes})"
    return f"Use {template.replace('{}', mode)}."


def _check_options(mode: Pad | Concat) -> None:
    if mode.sizes is not None:
        object.__setattr__(mode, "sizes", tuple(sorted(set(_checks.integers("sizes", mode.sizes)))))
    if not isinstance(mode.fill, NUMBERS):
        raise TypeError(f"fill must be a number, not {mode.fill!r}.")


def _aligned(
    name: str, arrays: list[Array], axes: tuple[int, ...]
) -> tuple[list[Array], list[int], DType]:
    """Checks that the arrays differ only along `axes`, and gives `[]` the others' shape."""
    which = next((i for i, array in enumerate(arrays) if array.shape != (0,)), 0)
    model = arrays[which]
    free = [axis % model.ndim for axis in axes if -model.ndim <= axis < model.ndim]
    if len(set(free)) != len(axes):
        raise ValueError(
            f"{name} has shape {model.shape} in example {which}, which does not have the axes "
            f"{axes}. Name axes that it has, or leave this key out of Collate to stack it."
        )
    empty = [0 if axis in free else size for axis, size in enumerate(model.shape)]
    arrays = [array.reshape(empty) if array.shape == (0,) else array for array in arrays]
    for i, array in enumerate(arrays):
        fixed = [0 if axis in free else size for axis, size in enumerate(array.shape)]
        if fixed != empty:
            raise ValueError(
                f"{name} has shape {model.shape} in example {which} and {array.shape} in example "
                f"{i}, but only axes {axes} may differ. {padding_advice(arrays, '{}', free)}"
            )
    return arrays, free, common_dtype(name, arrays)


def _fit(what: str, length: int, sizes: tuple[int, ...], remedy: str) -> int:
    if sizes and length > sizes[-1]:
        raise ValueError(
            f"{what} has length {length}, but the largest size is {sizes[-1]}. "
            f"Add a larger size, {remedy}."
        )
    return next((size for size in sizes if size >= length), length)


def _ragged(blocks: Array, padding: int | None = None) -> Ragged:
    groups, size, *rest = blocks.shape
    joined = Ragged.of(blocks.reshape(groups * size, *rest), groups)
    return marks.put(joined, marks.Mark(padding, is_joined=True))
