"""The saved form of a position. docs/resume.md describes it; every release must read version 1."""

import itertools
import json
import zlib
from collections.abc import Mapping
from typing import Any

from prefetch._runtime.stage import Cursor, Stage

VERSION = 1

_FIELDS = ("version", "recipe", "epoch", "position")


class Recipe:
    """What a state is valid for: the stages that set the order, as they stand now."""

    def __init__(self, last: Stage) -> None:
        stages = list(last.walk())
        orders = [stage.order() if callable(stage.order) else stage.order for stage in stages]
        self._steps = [order for order in orders if order]
        self._obstacle = next((stage.unresumable for stage in stages if stage.unresumable), "")

    def save(self, cursor: Cursor, obstacle: object = None) -> dict[str, Any]:
        """`obstacle` is a reason, found while running, why the position cannot be restored."""
        _refuse(self._obstacle or obstacle)
        values = [VERSION, self._steps, cursor[0], cursor[1:]]
        text = json.dumps(values)
        return {**dict(zip(_FIELDS, json.loads(text))), "checksum": _checksum(text)}

    def load(self, state: Any) -> Cursor:
        _refuse(self._obstacle)
        if not isinstance(state, Mapping) or "version" not in state:
            raise ValueError(f"This is not a saved state: {state!r:.80}. Pass Stream.state().")
        if isinstance(state["version"], int) and state["version"] > VERSION:
            raise ValueError(
                f"The state has the newer format version {state['version']}, and this release "
                f"reads up to {VERSION}. Upgrade jax-prefetch."
            )
        try:
            # Checkpoint libraries may hand numbers back as NumPy's.
            text = json.dumps([state[field] for field in _FIELDS], default=lambda x: x.tolist())
            whole = state["checksum"] == _checksum(text)
        except (KeyError, TypeError, ValueError, AttributeError):
            whole = False
        if not whole:
            raise ValueError(
                "The state is damaged: it does not match its checksum. Restore it unedited, as "
                "JSON, or use an earlier checkpoint."
            )
        _, steps, epoch, position = json.loads(text)
        for saved, own in itertools.zip_longest(steps, self._steps, fillvalue="nothing"):
            if saved != own:
                raise ValueError(
                    f"The state is from another recipe: it has {saved} where this pipeline has "
                    f"{own}. Build the pipeline as it was, or start afresh with iterate(epoch=n)."
                )
        return _tuples([epoch, *position])  # type: ignore[no-any-return]


def _refuse(obstacle: object) -> None:
    if obstacle:
        raise ValueError(f"This stream cannot be resumed: {obstacle}.")


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
