"""Rewrites a state of format 1 as one of format 2. Its stages say whose each entry is."""

import re
from typing import Any, NamedTuple

Plain = tuple[Any, ...]

FIELDS = ("recipe", "epoch", "position")

_SOURCES = ("source", "indices", "sampler")
_WITHOUT_ENTRY = ("load", "batch")
_HOLDERS = ("shuffle", "bucket", "pack")


class _Step(NamedTuple):
    """One saved stage, in today's words, with the stages that it reads."""

    kind: str
    description: str
    setting: Any
    inputs: list["_Step"]


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    steps: list[_Step] = []
    unread: list[_Step] = []
    for line in fields["recipe"]:
        step = _parse(line)
        for _ in range(_input_count(step)):
            step.inputs.insert(0, unread.pop())
        steps.append(step)
        unread.append(step)
    epoch, *position = _cursor(steps[-1], (fields["epoch"], *fields["position"]))
    numbered = enumerate(steps, 1)
    return {
        "recipe": tuple(step.description for step in steps),
        "settings": tuple((str(n), step.setting) for n, step in numbered if step.setting),
        "epoch": epoch,
        "position": tuple(position),
        "history": (),
        "shifts": (),
        "named": False,
        "rules": 1,
    }


def _parse(line: str) -> _Step:
    """Takes out of the line what may now change on resume."""
    kind = line.partition("(")[0]
    if found := re.fullmatch(r"(batch\()(\d+), (.*)", line):
        return _Step(kind, found[1] + found[3], int(found[2]), [])
    if found := re.fullmatch(r"(.*)batch_size=(\d+), (.*)", line):
        return _Step(kind, found[1] + found[3], int(found[2]), [])
    if found := re.fullmatch(r"mix\(\[(.*)\], (.*)", line):
        shares = tuple(map(float, found[1].split(",")))
        return _Step(kind, f"mix({len(shares)} inputs, {found[2]}", (shares, None), [])
    return _Step(kind, line, None, [])


def _input_count(step: _Step) -> int:
    if step.kind == "mix":
        return len(step.setting[0])
    return 0 if step.kind in _SOURCES else 1


def _cursor(step: _Step, old: Plain) -> Plain:
    if len(old) == 1 or step.kind == "source":
        return old
    if step.kind in _WITHOUT_ENTRY:
        return _cursor(step.inputs[0], old)
    if step.kind == "indices":
        epoch, batches = old
        return epoch, batches * step.setting
    if step.kind == "sampler":
        epoch, (batches, checksum) = old
        return epoch, (batches * (step.setting or 1), checksum, step.setting or 0)
    if step.kind in _HOLDERS:
        return old[0], _holder(step, old[1])
    if step.kind == "mix":
        return old[0], _mix(step, old[1])
    entry = old[-1]
    if step.kind == "sync_hosts" and entry is not None:
        entry = _cursor(step.inputs[0], entry)
    return (*_cursor(step.inputs[0], old[:-1]), entry)


def _holder(step: _Step, old: Plain) -> Plain:
    epoch, anchor, oldest, read, note = old
    # Shuffle was draining, or pack was in a block that went as far as it had read.
    ended = step.kind != "bucket" and note > 0
    if step.kind == "pack":
        note = (note, 0)
    return epoch, _cursor(step.inputs[0], anchor), oldest, read, note, ended, ("frontier", None)


def _mix(step: _Step, old: Plain) -> Plain:
    epoch, picks, old_cursors = old
    cursors: list[Plain | None] = []
    ended = []
    for which, (share, cursor) in enumerate(zip(step.setting[0], old_cursors)):
        if not share:
            cursors.append((epoch,))
        elif cursor is None:
            cursors.append(None)
            ended.append((which, None))
        else:
            cursors.append(_cursor(step.inputs[which], cursor))
    return epoch, picks, picks - len(ended), tuple(cursors), tuple(ended)
