"""Objects with a `set_epoch` of their own, as torch's samplers and Hugging Face's streams have."""

import contextlib
import inspect
import operator
from typing import Any

_ATTRIBUTES = ("epoch", "_epoch", "current_epoch", "_current_epoch", "cur_epoch")


class MadeOfDatasets:
    """A dataset whose epoch is that of the datasets which it reads."""

    def _parts(self) -> list[Any]:
        raise NotImplementedError

    def set_epoch(self, epoch: int) -> None:
        """Calls the `set_epoch` of each dataset within that has one."""
        for part in self._parts():
            if takes_epoch(part):
                part.set_epoch(epoch)


def _parts_with_epoch(thing: Any) -> list[Any] | None:
    """None unless all that its `set_epoch` does is to pass the call on."""
    if getattr(type(thing), "set_epoch", None) is not MadeOfDatasets.set_epoch:
        return None
    return [part for part in thing._parts() if takes_epoch(part)]


def takes_epoch(thing: object) -> bool:
    """Whether it has a `set_epoch` that needs nothing but the epoch."""
    method = getattr(thing, "set_epoch", None)
    if not callable(method) or _parts_with_epoch(thing) == []:
        return False
    try:
        inspect.signature(method).bind(0)
    except TypeError:
        return False
    except ValueError:  # A compiled method may not say what it takes.
        pass
    return True


def shown_epoch(thing: object) -> int | None:
    """The epoch that one of its attributes shows, or None if it hides its epoch."""
    if parts := _parts_with_epoch(thing):
        epochs = set(map(shown_epoch, parts))
        return epochs.pop() if len(epochs) == 1 else None
    for name in _ATTRIBUTES:
        with contextlib.suppress(AttributeError, TypeError):
            value = getattr(thing, name)
            return 0 if value is None else max(0, operator.index(value))
    return None
