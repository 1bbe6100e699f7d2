"""Joins the states of several hosts into one, from which another number of hosts can go on."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from prefetch._state.document import Fields

# What begins the name of a shard, in a label.
_SHARD = '["shard '


def by_shard(entries: object) -> tuple[Any, ...]:
    """Tags a tuple of entries, each of which begins with the index of its shard."""
    return None, "shards", entries


def joined(states: Sequence[Fields]) -> Fields:
    """The shards of all `states`, which must agree on everything else."""
    epoch, *position = _joined([(each["epoch"], *each["position"]) for each in states])
    fields = {**states[0], "epoch": epoch, "position": tuple(position)}
    fields["recipe"] = {key: text for each in states for key, text in each["recipe"].items()}
    for name in ("settings", "history", "shifts"):
        entries = sorted((entry for each in states for entry in _own(each, name)), key=_label)
        fields[name] = [_for_label(list(each)) for _, each in itertools.groupby(entries, _label)]
    return fields


def _joined(values: Sequence[Any]) -> Any:
    first = values[0]
    if all(map(_is_by_shard, values)):
        return _all_shards(values)
    if all(value == first for value in values):
        return first
    if not all(isinstance(value, tuple) and len(value) == len(first) for value in values):
        raise ValueError(
            f"The state holds the different positions of {len(values)} hosts, so it resumes only "
            "on the same hosts. To change their number, use Pipeline.from_shards, and move each "
            "stage that holds items, such as shuffle or pack, into its build function."
        )
    heads, *others = zip(*values)
    # A cursor begins with the latest epoch of its shards, and each host has seen only its own.
    head = max(heads) if all(isinstance(each, int) for each in heads) else _joined(heads)
    return (head, *map(_joined, others))


def _own(state: Fields, name: str) -> list[Any]:
    """Until its first item, a resumed host passes on what it was given of the others' shards."""
    shards = tuple(within for within in state["recipe"] if _SHARD in within)
    return [entry for entry in state[name] if _SHARD not in entry[0] or entry[0].startswith(shards)]


def _for_label(entries: list[Any]) -> Any:
    """The hosts' settings, histories or shifts of one stage."""
    label, value, *_ = entries[0]
    return (label, _all_shards(each[1] for each in entries)) if _is_by_shard(value) else entries[0]


def _all_shards(values: Iterable[Any]) -> tuple[Any, ...]:
    """A shard may be in several states. The entry with the most items is the latest."""
    every = sorted((entry for _, _, entries in values for entry in entries), key=lambda x: x[:2])
    by_index = {entry[0]: entry for entry in every}
    return by_shard(tuple(by_index.values()))


def _is_by_shard(value: object) -> bool:
    match value:
        case (None, "shards", tuple()):
            return True
    return False


def _label(entry: Sequence[Any]) -> Any:
    return entry[0]
