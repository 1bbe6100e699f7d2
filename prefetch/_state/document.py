"""A state as plain data: its fields, its checksum, and the forms that it may come back in."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

VERSION = 2

_FIELDS = {
    1: ("recipe", "epoch", "position"),
    2: ("recipe", "settings", "epoch", "position", "history", "shifts", "named", "rules"),
}
# A field that has its usual value is left out.
_USUAL: dict[str, object] = {
    "settings": [],
    "history": [],
    "shifts": [],
    "named": False,
    "rules": 2,
}


def seal(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A state of the newest format."""
    text = json.dumps([VERSION, *(fields[name] for name in _FIELDS[VERSION])])
    state = dict(zip(("version", *_FIELDS[VERSION]), json.loads(text)))
    unusual = {name: x for name, x in state.items() if name not in _USUAL or x != _USUAL[name]}
    return {**unusual, "checksum": _checksum(text)}


def unseal(state: object) -> tuple[int, dict[str, Any]]:
    """The version and the fields of a state that is whole. Lists come back as tuples."""
    given = _parsed(state)
    if not isinstance(given, Mapping) or "version" not in given:
        raise ValueError(f"This is not a saved state: {state!r:.80}. Pass Stream.state().")
    try:
        version = _restored(given["version"])
        if not isinstance(version, int) or version <= VERSION:
            values = [_restored({**_USUAL, **given}[name]) for name in _FIELDS[version]]
            if _restored(given["checksum"]) == _checksum(json.dumps([version, *values])):
                return version, dict(zip(_FIELDS[version], values))
            version = None
    except (KeyError, TypeError, ValueError):
        version = None
    if version is None:
        raise ValueError(
            "The state is damaged: it does not match its checksum. Restore it unedited, as JSON, "
            "or use an earlier checkpoint."
        )
    raise ValueError(
        f"The state has the newer format version {version}, and this release reads up to "
        f"{VERSION}. Upgrade jax-prefetch."
    )


def _parsed(state: object) -> object:
    if hasattr(state, "tolist"):  # A checkpoint library has made the text an array.
        state = state.tolist()
    if not isinstance(state, str | bytes | bytearray):
        return state
    try:
        return json.loads(state)
    except ValueError as error:
        raise ValueError(
            f"The state is damaged, or not a saved state: it is not JSON ({error}). "
            "Pass json.dumps(stream.state()), whole."
        ) from None


def _restored(value: Any) -> Any:
    """Undoes what checkpoint libraries do: numbers become NumPy's, and lists become dicts."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        by_index = {int(key): entry for key, entry in value.items()}
        value = [by_index[index] for index in range(len(value))]
    if isinstance(value, list | tuple):
        return tuple([_restored(entry) for entry in value])
    return value


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
