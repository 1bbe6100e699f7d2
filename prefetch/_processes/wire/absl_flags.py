"""Gives a worker the values of the absl flags that its parent has parsed."""

import importlib
import sys
from typing import Any

from prefetch._processes.wire.pickling import Packer, Packet, unpack

Values = dict[str, Packet | str]  # For one that cannot be sent, the reason.


def values() -> Values:
    from absl.flags import FLAGS

    found: Values = {}
    for name in list(FLAGS) if FLAGS.is_parsed() else ():
        try:
            found[name] = Packer(sys.maxsize, set()).pack(FLAGS[name].value)
        except Exception as error:
            found[name] = str(error)
    return found


class Mirror:
    """Made in a worker once absl's flags have been imported.

    It defines each flag, since the script that did so does not run here. A module that then
    defines the same one leaves the value alone.
    """

    def __init__(self) -> None:
        self._flags = importlib.import_module("absl.flags")
        self._applied: Values = {}

        class Carried(self._flags.Flag):  # type: ignore[name-defined,misc]
            """It is unpickled when first read, since that may import anything."""

            sent: Packet | str | None = None

            @property
            def value(self) -> Any:
                if isinstance(self.sent, str):
                    raise TypeError(
                        f"The flag --{self.name} cannot be sent to a worker process ({self.sent}). "
                        "Keep what you need of it in the dataset."
                    )
                if self.sent is not None:
                    self.value = unpack(self.sent)
                return self.held

            @value.setter
            def value(self, value: Any) -> None:
                self.held = value
                self.sent = None

        self._carried = Carried

    def apply(self, parsed: Values) -> None:
        if not parsed or parsed is self._applied:
            return
        self._applied = parsed
        flags = self._flags
        for name, sent in parsed.items():
            if name not in flags.FLAGS:
                parser, serializer = flags.ArgumentParser(), flags.ArgumentSerializer()
                flags.FLAGS[name] = self._carried(
                    parser, serializer, name, None, "", allow_override=True
                )
            flag = flags.FLAGS[name]
            flag.using_default_value = False
            if isinstance(flag, self._carried):
                flag.sent = sent
            elif isinstance(sent, Packet):
                flag.value = unpack(sent)
        flags.FLAGS.mark_as_parsed()
