"""A state as plain data: its cursor, histories and checksum, and several hosts' states as one."""

import contextlib
import itertools
import json
import reprlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from prefetch._state import cursor as cursors
from prefetch._state import format_1
from prefetch._state.cursor import Cursor, Frontier, SavedFrontier, Snapshot, expanded
from prefetch._state.history import History, Mark, Span

VERSION = 3

_MOST_LEVELS = 200
_LARGEST_ARRAY = 2**23  # Entries. No part of a state has more.

Fields = dict[str, Any]

_FIELDS = ("recipe", "settings", "epoch", "position", "history", "shifts", "named", "rules")
# A field that has its usual value is left out.
_USUAL: dict[str, object] = {
    "settings": [],
    "history": [],
    "shifts": [],
    "named": False,
    "rules": VERSION,
}

# What begins the name of a shard, in a label.
_SHARD = '["shard '


def seal(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A state of the newest format."""
    text = json.dumps([VERSION, *(fields[name] for name in _FIELDS)])
    state = dict(zip(("version", *_FIELDS), json.loads(text)))
    unusual = {name: x for name, x in state.items() if name not in _USUAL or x != _USUAL[name]}
    return {**unusual, "checksum": _checksum(text)}


def unseal_each(state: object) -> list[Fields]:
    """The fields of a state, or of each host's in a gathered state. Lists come back as tuples.

    The field `recipe` holds the stages' descriptions. It comes back as a dict by named input, with
    the key "" for all other stages.
    """
    given = _parsed(state)
    hosts = given.get("hosts") if isinstance(given, Mapping) else None
    if isinstance(hosts, Mapping):  # A checkpoint library has made the list a dict.
        hosts = [hosts[key] for key in sorted(hosts, key=lambda key: str(key).zfill(9))]
    return [_unseal(each) for each in (hosts if isinstance(hosts, Sequence) and hosts else [given])]


def _unseal(state: object) -> Fields:
    given = _parsed(state)
    if not isinstance(given, Mapping) or "version" not in given:
        raise ValueError(
            f"This is not a saved state: {reprlib.repr(state):.80}. Pass Stream.state()."
        )
    version = None
    is_whole = False
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        version = _restored(given["version"])
        complete = {**_USUAL, "rules": version, **given}
        names = format_1.FIELDS if version == 1 else _FIELDS
        fields = {name: _restored(complete[name]) for name in names}
        checksum = _checksum(json.dumps([version, *fields.values()]))
        is_whole = _restored(given["checksum"]) == checksum
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"The state has the newer format version {version}, and this release reads up to "
            f"{VERSION}. Upgrade jax-prefetch."
        )
    if not is_whole:
        raise ValueError(
            "The state is damaged: it does not match its checksum. Restore it unedited, as JSON, "
            "or use an earlier checkpoint."
        )
    fields = format_1.migrate(fields) if version == 1 else fields
    by_input: dict[str, list[str]] = {"": []}
    for within, _, text in (line.rpartition("\t") for line in fields["recipe"]):
        by_input.setdefault(within, []).append(text)
    return {**fields, "recipe": by_input}


def json_text(state: object) -> str:
    """For a state of the user's in which `json_fault` finds none."""
    return json.dumps(state, default=lambda x: x.item(), separators=(",", ":"))


def json_fault(value: object, path: str = "state") -> str:
    """What in `value` would not come back from JSON, or "" if all would."""
    if path.count("[") > _MOST_LEVELS:
        return f"{path[:40]}... is nested too deeply, or contains itself"
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                return f"{path} has the key {key!r}, which would come back as a string"
    if isinstance(value, dict | list | tuple):
        entries = value.items() if isinstance(value, Mapping) else enumerate(value)
        faults = (json_fault(entry, f"{path}[{key!r}]") for key, entry in entries)
        return next(filter(None, faults), "")
    if value is None or isinstance(value, str | int | float | np.integer | np.floating | np.bool_):
        return ""
    return f"{path} is of type {type(value).__name__}"


def _parsed(state: object) -> object:
    if hasattr(state, "tolist") and np.size(state) == 1:  # type: ignore[arg-type]
        state = state.tolist()  # A checkpoint library has made the text an array.
    if not isinstance(state, str | bytes | bytearray):
        return state
    try:
        return json.loads(state)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"The state is damaged, or not a saved state: it is not JSON ({error}). "
            "Pass json.dumps(stream.state()), whole."
        ) from None


def _restored(value: Any) -> Any:
    """Undoes what checkpoint libraries do: numbers become NumPy's, and lists become dicts."""
    if hasattr(value, "tolist"):
        if np.size(value) > _LARGEST_ARRAY:
            raise ValueError
        value = value.tolist()
    if isinstance(value, Mapping):
        by_index = {int(key): entry for key, entry in value.items()}
        value = [by_index[index] for index in range(len(value))]
    if isinstance(value, list | tuple):
        return tuple([_restored(entry) for entry in value])
    return value


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def encode(value: object) -> Any:
    """No entry begins with a string, so one says which of the other kinds a list stands for."""
    value = expanded(value)
    if isinstance(value, Frontier):
        marks = tuple(mark for _, mark in sorted(cursors.furthest_marks(value.cursor).items()))
        value = SavedFrontier(cursors.digest(value.cursor), marks)
    if isinstance(value, SavedFrontier):
        return ["frontier", value.digest, *map(encode, value.marks)]
    if isinstance(value, Mark):
        return ["mark", value.history.name, value.epoch, value.steps, *_encode_check(value.check)]
    if isinstance(value, Snapshot):
        return ["snapshot", *value]
    if isinstance(value, tuple):
        return [encode(entry) for entry in value]
    return value


def decode(value: Any, history_of: Callable[[str], History]) -> Any:
    match value:
        case ("frontier", digest, *marks):
            return SavedFrontier(digest, tuple(decode(mark, history_of) for mark in marks))
        case ("mark", name, epoch, steps, *check):
            return Mark(history_of(name), epoch, steps, *check)
        case ("snapshot", items, text):
            return Snapshot(items, text)
        case tuple():
            return tuple([decode(entry, history_of) for entry in value])
    return value


def encode_histories(cursor: Cursor) -> list[Any]:
    """The part of each history that a replay from `cursor` will go through."""
    marks = sorted(cursors.marks_in(cursor, frontiers=False), key=lambda mark: mark.step)
    earliest = {mark.history.name: mark.step for mark in reversed(marks)}
    beginning = (min(_opening_epochs(cursor), default=0), 0)
    saved = []
    for name, furthest in sorted(cursors.furthest_marks(cursor).items()):
        # A cache is filled again from the start of its own epoch, which may be an earlier one.
        first = earliest.get(name, min(beginning, (furthest.epoch, 0)))
        # One step back: a stage that is draining at its input's end has counted that end.
        events = furthest.history.events_between((first[0], first[1] - 1), furthest.step)
        spans = furthest.history.spans_after(first)
        if events or spans:
            saved.append([name, events, spans])
    return saved


def recall_histories(saved: Any, cursor: Cursor, history_of: Callable[[str], History]) -> None:
    for name, mark in cursors.furthest_marks(cursor).items():
        history_of(name).reached = mark
    for name, events, spans in saved:
        history_of(name).recalled = frozenset(events)
        history_of(name).earlier = [Span(*span) for span in spans]


def _encode_check(check: object) -> list[object]:
    if isinstance(check, Frontier):  # A digest for every item would cost too much.
        return [cursors.digest(check.cursor)]
    return [] if check is None else [check]


def _opening_epochs(value: object) -> Iterator[int]:
    """The epochs from whose start a replay may go. A start has no marks to say so."""
    value = expanded(value)
    match value:
        case (int(epoch),):
            yield epoch
        case tuple() if type(value) is tuple:
            for entry in value:
                yield from _opening_epochs(entry)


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
