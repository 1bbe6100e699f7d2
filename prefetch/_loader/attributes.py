"""The attributes of a `DataLoader`. Assigning one builds the loader anew."""

import functools
from typing import Any, Generic, TypeVar

from prefetch._loader import plans, samplers, streaming
from prefetch._loader.config import Arguments, Config
from prefetch._loader.loading import load
from prefetch._runtime.epochs import Chain, Epochs, epochs_of
from prefetch._runtime.stage import Stage
from prefetch._stages import flow
from prefetch._state.default_seeds import Seed
from prefetch._workers.options import WorkerCount

T = TypeVar("T")

_FUNCTIONS = ("collate_fn", "worker_init_fn")


class _Given(Generic[T]):
    """An argument as it was given, unless a subclass has put something else under its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "Attributes | None", owner: type | None = None) -> T:
        if loader is None:
            return self  # type: ignore[return-value]
        value: T = _shown(self._name, vars(loader))
        return value


class Attributes(Chain):
    """Those that torch's loader has."""

    dataset = _Given[Any]()
    batch_size = _Given[int | None]()
    sampler = _Given[Any]()
    batch_sampler = _Given[Any]()
    num_workers = _Given[WorkerCount]()
    collate_fn = _Given[Any]()
    pin_memory = _Given[bool]()
    drop_last = _Given[bool]()
    timeout = _Given[float]()
    worker_init_fn = _Given[Any]()
    multiprocessing_context = _Given[Any]()
    generator = _Given[Any]()
    prefetch_factor = _Given[int | None]()
    persistent_workers = _Given[bool]()
    pin_memory_device = _Given[str]()
    in_order = _Given[bool]()

    _arguments: Arguments
    _checked: Config
    _stage: Stage[Any]
    _epochs: Epochs
    _in_subclass_init = False

    def __init_subclass__(cls, **options: Any) -> None:
        """Marks a loader for as long as a subclass's `__init__` runs."""
        super().__init_subclass__(**options)
        init = vars(cls).get("__init__")
        if init is None or Attributes in cls.__bases__:
            return

        @functools.wraps(init)
        def marked_init(self: Attributes, *args: Any, **kwargs: Any) -> None:
            outer = self._in_subclass_init
            self._in_subclass_init = True
            try:
                init(self, *args, **kwargs)
            finally:
                self._in_subclass_init = outer

        cls.__init__ = marked_init  # type: ignore[assignment, method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        is_argument = "_checked" in vars(self) and name in vars(self._arguments)
        if not is_argument or self._belongs_to_subclass(name):
            super().__setattr__(name, value)
            return
        # Assigning back what `_shown` makes up, such as the default collator, changes nothing.
        if value is not _shown(name, vars(self)) or value is getattr(self._arguments, name):
            self._reassign(name, value)
        vars(self).pop(name, None)
        if not hasattr(type(self), name):
            vars(self)[name] = value

    def __getstate__(self) -> dict[str, Any]:
        """Stages are closures, so a copy builds its own from the arguments."""
        state = {**vars(self), "_messages": self._checked.workers.messages}
        state["_seed"] = self._checked.seed
        del state["_stage"], state["_checked"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build_stages(self._arguments, vars(self).pop("_seed"), vars(self).pop("_messages"))

    def _belongs_to_subclass(self, name: str) -> bool:
        """A subclass may have a use of its own for a name such as `transform` or `seed`."""
        if Attributes in type(self).__bases__:
            return False
        if self._in_subclass_init and name in _FUNCTIONS and getattr(self._arguments, name):
            return True  # It has passed up a wrapper, and keeps the function that is inside.
        return name == "generator" or not isinstance(getattr(type(self), name, None), _Given)

    def _reassign(self, name: str, value: Any) -> None:
        old = self._checked
        self._build_stages(self._arguments.replace(**{name: value}), old.seed, old.workers.messages)
        if isinstance(self._checked.dataset, Chain) or isinstance(old.dataset, Chain):
            self._epochs = self._new_epochs()

    def _build_stages(self, arguments: Arguments, seed: Seed | None, messages: list[Any]) -> None:
        """`seed` and `messages` are what it had before an assignment or a copy."""
        config = Config(arguments, seed)
        config.workers.messages.extend(messages)
        if config.is_indexed:
            stage = load(
                samplers.sampled(config) if config.is_sampled else plans.planned(config), config
            )
        else:
            stage = (
                streaming.load_copies(config) if config.reads_copies else streaming.streamed(config)
            )
        if config.workers.count:
            stage = flow.buffer(stage, "DataLoader", 1, config.timeout)
        self._arguments = arguments
        self._checked = config
        self._stage = stage

    def _new_epochs(self) -> Epochs:
        dataset = self._checked.dataset
        return epochs_of(dataset) if isinstance(dataset, Chain) else Epochs()


def _shown(name: str, fields: dict[str, Any]) -> Any:
    if "_arguments" not in fields:
        raise AttributeError(f"{name} is not set before DataLoader.__init__ has run.")
    arguments: Arguments = fields["_arguments"]
    if name == "batch_size" and arguments.batch_sampler is not None:
        return None
    if name == "collate_fn" and arguments.batch_size is not None:
        return fields["_checked"].batcher.collate_fn
    return getattr(arguments, name)
