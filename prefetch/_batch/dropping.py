"""Tells a collator that has dropped examples from one whose short axis is time, or a constant.

Shapes cannot tell them apart. An axis of examples is one that has one entry when a stand-in is
given one example, and two when it is given that example twice.
"""

import weakref
from typing import Any, NamedTuple

from prefetch._batch import collated
from prefetch._batch.collated import Axis
from prefetch._batch.rehearsal import rehearse, stand_in
from prefetch._batch.types import Batch, Collator

_ENOUGH_EXAMPLES = 4
_MOST_LAYOUTS = 64


class Kept(NamedTuple):
    """How many examples are left in a batch, and the axes along which they lie."""

    rows: int
    axes: set[Axis]


class _Roles(NamedTuple):
    of_examples: set[Axis]
    steady: set[Axis]  # Those that more examples do not lengthen.

    def rule_out_drops(self, lengths: dict[Axis, int], count: int) -> bool:
        if self.of_examples:
            return all(lengths[axis] == count for axis in self.of_examples)
        return all(length >= count or axis in self.steady for axis, length in lengths.items())


# By the collator's id, and then by layout. It only ever spares a search that would find no drop, so
# no batch depends on those before it.
_known: dict[int, dict[frozenset[Axis], _Roles]] = {}
_kept_alive: list[Collator] = []


def find_kept(collate_fn: Collator, examples: list[Any], batch: Batch) -> Kept | None:
    """None unless `batch`, which `collate_fn` made of `examples`, lacks some of them."""
    count = len(examples)
    lengths = collated.axis_lengths(batch)
    known = _known_of(collate_fn)
    layout = frozenset(lengths)
    if known.get(layout, _Roles(set(), set())).rule_out_drops(lengths, count):
        return None
    with stand_in(collate_fn, examples) as collate:
        roles = _find_roles(collate, examples, lengths)
    if not roles.of_examples and 0 in lengths.values():
        return _none_kept(collate_fn, examples, lengths)
    if len(known) >= _MOST_LAYOUTS:
        known.clear()
    known[layout] = roles
    rows = max((lengths[axis] for axis in roles.of_examples), default=count)
    if rows >= count:
        return None
    return Kept(rows, {axis for axis in roles.of_examples if lengths[axis] == rows})


def _find_roles(collate: Collator, examples: list[Any], lengths: dict[Axis, int]) -> _Roles:
    steady = set(lengths)
    doubtful: set[Axis] = set()
    found: list[set[Axis]] = []
    for example in examples:
        try:
            one = collated.axis_lengths(collate([example]))
            two = collated.axis_lengths(collate([example, example]))
        except Exception:  # Perhaps it dropped this one, and had nothing left to stack.
            continue
        grown = {axis for axis in lengths if 0 < one.get(axis, 0) < two.get(axis, 0)}
        if not grown:
            # It may have dropped this one, and given a dummy row.
            doubtful |= {axis for axis in one if one[axis] <= 1}
            continue
        steady = {axis for axis in steady - grown if one.get(axis)}
        found.append({axis for axis in grown if (one[axis], two[axis]) == (1, 2)})
        # Joined sequences pass for rows until an example is longer than one.
        is_agreed = len({lengths[axis] for axis in set.intersection(*found)}) <= 1
        if is_agreed and len(found) >= _ENOUGH_EXAMPLES:
            break
    if not found:
        return _Roles(set(), steady - doubtful)
    return _Roles(set.intersection(*found), steady)


def _none_kept(collate_fn: Collator, examples: list[Any], lengths: dict[Axis, int]) -> Kept | None:
    """Every example was dropped if the batch has an empty axis, and nothing of any of them."""
    try:
        once = rehearse(collate_fn, examples[:1])
        if not collated.same(once, rehearse(collate_fn, examples * 2)):
            return None
    except Exception:  # It needs a whole batch, so it has one.
        return None
    empty = [axis for axis, length in lengths.items() if not length]
    first_of_each = {axis.path: axis for axis in reversed(empty)}
    return Kept(0, set(first_of_each.values()))


def _known_of(collate_fn: Collator) -> dict[frozenset[Axis], _Roles]:
    key = id(collate_fn)  # A collator need not be hashable.
    if key not in _known:
        try:
            weakref.finalize(collate_fn, _known.pop, key, None)
        except TypeError:  # Nothing would say when its id passed to another.
            _kept_alive.append(collate_fn)
    return _known.setdefault(key, {})
