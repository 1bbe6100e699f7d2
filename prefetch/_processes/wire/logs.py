"""Takes what a worker logs to the handlers of its parent."""

import logging
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_PLAIN = (str, int, float, bool, type(None))


class Loggers(NamedTuple):
    """The parent's settings.

    Attributes:
        by_name: Each logger's level, whether it propagates, and whether it has handlers.
        disabled_up_to: What `logging.disable` was given.
    """

    by_name: dict[str, tuple[int, bool, bool]]
    disabled_up_to: int


class Logged(NamedTuple):
    """The fields of a record that has reached the handlers of `logger`."""

    logger: str
    fields: dict[str, Any]


def settings() -> Loggers:
    manager = logging.root.manager
    by_name = {}
    for name, logger in {**manager.loggerDict.copy(), "root": logging.root}.items():
        if isinstance(logger, logging.Logger):
            handles = any(type(each) is not logging.NullHandler for each in logger.handlers)
            if logger.level or handles or not logger.propagate or logger is logging.root:
                by_name[name] = (logger.level, logger.propagate, handles)
    return Loggers(by_name, manager.disable)


def handle(logged: Logged) -> None:
    """In the parent."""
    record = logging.makeLogRecord(logged.fields)
    source = logging.getLogger(record.name)
    if source.disabled or not source.filter(record):
        return
    for handler in logging.getLogger(logged.logger).handlers:
        if record.levelno >= handler.level:
            handler.handle(record)


class Mirror:
    """Makes a worker's loggers like its parent's."""

    def __init__(self, send: Callable[[Logged], None]) -> None:
        self._send = send
        self._applied: dict[str, tuple[int, bool, bool]] = {}
        self._disabled_up_to = 0

    def apply(self, loggers: Loggers, *, only_changes: bool) -> None:
        """With `only_changes`, what `worker_init_fn` has set lasts while the parent's does."""
        if not only_changes or loggers.disabled_up_to != self._disabled_up_to:
            logging.disable(loggers.disabled_up_to)
        self._disabled_up_to = loggers.disabled_up_to
        as_new = dict.fromkeys(self._applied, (logging.NOTSET, True, False))
        for name, setting in {**as_new, **loggers.by_name}.items():
            if name == "absl" and "absl.logging" not in sys.modules:
                continue  # absl has to make it, from a class of its own.
            # Setting absl's flags may have changed its level.
            if only_changes and setting == self._applied.get(name) and name != "absl":
                continue
            self._applied[name] = setting
            level, propagates, handles = setting
            logger = logging.getLogger(name)
            if logger.level != level:
                logger.setLevel(level)
            logger.propagate = propagates
            if handles:  # Any that an import has added here, it has added in the parent too.
                logger.handlers = [_Forwarder(name, self._send)]
            else:
                logger.handlers = [h for h in logger.handlers if type(h) is not _Forwarder]


def _plain(value: object) -> object:
    """A number stays one, for a format such as `%(loss).2f`."""
    if isinstance(value, np.number):
        value = value.item()
    return value if type(value) in _PLAIN else str(value)


class _Forwarder(logging.Handler):
    def __init__(self, logger: str, send: Callable[[Logged], None]) -> None:
        super().__init__()
        self._logger = logger
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Turns an exception into text.
            # Not the private ones: with absl's mark of a fatal record, the parent would abort.
            fields = {key: _plain(x) for key, x in vars(record).items() if not key.startswith("_")}
            fields.update(msg=record.getMessage(), args=None, exc_info=None)
            self._send(Logged(self._logger, fields))
        except OSError:  # This is a worker's own child, which has no connection.
            print(self.format(record), file=sys.stderr)
        except Exception:
            self.handleError(record)
