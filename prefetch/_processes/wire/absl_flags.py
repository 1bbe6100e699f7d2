"""Gives a worker the values of the absl flags that its parent has parsed."""

import sys
from typing import Any

from prefetch._processes.wire.pickling import Packer, Packet, unpack

Values = dict[str, Packet | str]  # For one that cannot be sent, the reason.


def capture(flags: Any) -> Values:
    found: Values = {}
    for name in list(flags.FLAGS) if flags.FLAGS.is_parsed() else ():
        try:
            found[name] = Packer(sys.maxsize, set()).pack(flags.FLAGS[name].value)
        except Exception as error:
            found[name] = str(error)
    return found


def apply(flags: Any, parsed: Values) -> None:
    """Defines each flag, since the script that did so does not run in a worker.

    A module that then defines the same flag leaves its value alone.
    """
    lazy_flag = type("LazyFlag", (_LazyValue, flags.Flag), {})
    parser, serializer = flags.ArgumentParser(), flags.ArgumentSerializer()
    for name, sent in parsed.items():
        if name not in flags.FLAGS:
            flags.FLAGS[name] = lazy_flag(parser, serializer, name, None, "", allow_override=True)
        flag = flags.FLAGS[name]
        flag.using_default_value = False
        if isinstance(flag, _LazyValue):
            flag.sent = sent
        elif isinstance(sent, Packet):
            flag.value = unpack(sent)
    if parsed:
        flags.FLAGS.mark_as_parsed()


class _LazyValue:
    """Has a flag unpickle its value when it is first read, since that may import anything."""

    name: str
    sent: Packet | str | None

    @property
    def value(self) -> Any:
        if isinstance(self.sent, str):
            raise TypeError(
                f"The flag --{self.name} cannot be sent to a worker process ({self.sent}). "
                "Keep what you need of it in the dataset."
            )
        if self.sent is not None:
            self.value = unpack(self.sent)
        return self._unpickled

    @value.setter
    def value(self, value: Any) -> None:
        self._unpickled = value
        self.sent = None
