"""What a stage is, and how a pipeline's stages are laid out for a stream."""

import collections
import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any, Generic, Self, TypeVar

import jax

from prefetch import _checks
from prefetch._runtime.meter import Meter
from prefetch._runtime.scope import Place, Scope, StageNode, StreamContext
from prefetch._runtime.traits import Execution, Order, Output, unknown_length
from prefetch._state.cursor import Cursor, Pairs
from prefetch._state.history import History
from prefetch._state.randomness import make_key

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")

Runner = Callable[[Scope, Cursor], Pairs[U]]

# Each stage takes up to three of Python's 1,000 frames, and one that sets the order twice that.
MAX_STAGES = 300

_RANDOM_STAGES_OF_NAMED_INPUTS = 1000

_UNKNOWN_ORDER = Order()
_ON_THE_READING_THREAD = Execution()


@dataclasses.dataclass(frozen=True, eq=False)
class Stage(Generic[T_co]):
    """One step of a pipeline, which gives items of type `T_co`. It holds no thread or position.

    Attributes:
        name: What reports, errors and traces call it.
        run: Opens its inputs through the scope, and returns the pairs that follow the cursor.
            It runs none of the user's code before the first pair is asked for.
        inputs: The stages that it reads.
        check: Called as a stream is made, to raise any error early.
    """

    name: str
    run: Runner[T_co]
    inputs: tuple["Stage[Any]", ...] = ()
    order: Order = _UNKNOWN_ORDER
    execution: Execution = _ON_THE_READING_THREAD
    output: Output = dataclasses.field(default_factory=Output)
    check: Callable[[], None] | None = None
    depth: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        _checks.optional_text("name", self.name)
        if self.execution.buffer and any(stage.execution.collective for stage in self.walk()):
            raise ValueError(
                f"{self.name} would run sync_hosts on a background thread, where a collective can "
                "hang or give wrong numbers. Make sync_hosts the last stage."
            )
        depth = max((stage.depth for stage in self.inputs), default=0)
        depth += 2 if self.order.description else 1
        if depth > MAX_STAGES:
            raise ValueError(
                f"{self.name} makes the pipeline too long. The limit is {MAX_STAGES} stages, "
                "where each that sets the order counts twice. Join several maps into one function."
            )
        object.__setattr__(self, "depth", depth)

    def then(
        self,
        name: str,
        run: Runner[U],
        *,
        order: Order = _UNKNOWN_ORDER,
        execution: Execution = _ON_THE_READING_THREAD,
        output: Output | None = None,
        check: Callable[[], None] | None = None,
    ) -> "Stage[U]":
        """A stage that reads this one."""
        return Stage(name, run, (self,), order, execution, output or self.output.remade(), check)

    def walk(self) -> Iterator["Stage[Any]"]:
        """Every stage up to and including this one, sources first."""
        for stage in self.inputs:
            yield from stage.walk()
        yield self

    def random_stages(self) -> int:
        """A number for the RNG of a later stage. It must not depend on inputs that may change."""
        if self.order.input_names:
            return _RANDOM_STAGES_OF_NAMED_INPUTS
        return self.order.numbered + sum(map(Stage.random_stages, self.inputs))

    def items_left(
        self, cursor: Cursor, count: Callable[[float], float] = lambda left: left
    ) -> float | None:
        """How many items follow `cursor`, or what `count` makes of that. None if it is unknown."""
        left = self.output.items_left(cursor)
        return None if left is None else count(left)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __str__(self) -> str:
        if len(self.inputs) == 1:
            return f"{self.inputs[0].__str__()} -> {self.name}"
        if self.inputs:
            return f"{self.name}[{'; '.join(map(str, self.inputs))}]"
        return self.name


class StreamLayout:
    """A pipeline's stages, made ready for one stream.

    A label is the number of stages that set the order, up to and including this one. So buffers,
    which may change on resume, do not move it. A stage between two of those adds a count.
    A named input is numbered apart, after its name, so that it moves no other label.

    Attributes:
        nodes: Each stage with its node, sources first.
        named_inputs: For each label, the named inputs that it lies within, or "".
        root: Stands for whoever reads the last stage.
    """

    def __init__(
        self, last: Stage[Any], context: StreamContext, place: Place, prefix: str = ""
    ) -> None:
        self.nodes: list[tuple[Stage[Any], StageNode]] = []
        self.named_inputs: dict[str, str] = {}
        self._context = context
        self._within = ""
        self._input_path = ""  # Such as "books/", within the inputs of a mix that have names.
        self._prefix = prefix
        self._ordered = 0
        self._unordered = 0
        self._names: collections.Counter[str] = collections.Counter()
        node = self._lay_out(last, place)
        meter = Meter("caller", Execution(hands_on_memory=True), [node.meter])
        self.root = StageNode(node.run, (node,), meter, prefix, place, {})

    def _lay_out(self, stage: Stage[Any], place: Place) -> StageNode:
        if stage.output.promised or place.promised:
            place = place._replace(held=False, promised=True)
        inputs = []
        for which, each in enumerate(stage.inputs):
            outside = (self._within, self._input_path, self._ordered, self._unordered)
            if stage.order.input_names:
                self._within += f"{self._ordered + 1}[{json.dumps(stage.order.input_names[which])}]"
                self._input_path += f"{stage.order.input_names[which]}/"
                self._ordered = self._unordered = 0
            inputs.append(self._lay_out(each, _place_of_input(stage, place, which)))
            if stage.order.input_names:
                self._within, self._input_path, self._ordered, self._unordered = outside
        if stage.check is not None:
            stage.check()
        # An inner pipeline's one-shot iterator is made anew on resume.
        if stage.order.unresumable and not (self._prefix and stage.order.is_one_shot):
            self._context.obstacle = self._context.obstacle or stage.order.unresumable
        label = self._prefix + self._within + self._next_number(stage)
        self.named_inputs[label] = self._within
        meter = Meter(self._next_name(stage), stage.execution, [each.meter for each in inputs])
        histories = {}
        if stage.order.seed and (self._context.rules < 3 or jax.distributed.is_initialized()):
            stage.order.seed.share()
        if stage.order.setting is not None:
            histories[label] = self._history(label)
            histories[label].setting = stage.order.setting.value()
        node = StageNode(stage.run, tuple(inputs), meter, label, place, histories)
        self.nodes.append((stage, node))
        return node

    def _history(self, label: str) -> History:
        if self._prefix:  # A stream must not keep a history for every inner pipeline.
            return self._context.histories.get(label) or History(label)
        return self._context.history(label)

    def _next_number(self, stage: Stage[Any]) -> str:
        if stage.order.description:
            self._ordered += 1
            self._unordered = 0
            return str(self._ordered)
        if not stage.execution.workers_option:  # Only a stage that can skip has a history.
            return str(self._ordered)
        self._unordered += 1
        return f"{self._ordered}.{self._unordered}"

    def _next_name(self, stage: Stage[Any]) -> str:
        name = self._input_path + stage.name
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name} #{self._names[name]}"


def _place_of_input(stage: Stage[Any], place: Place, which: int) -> Place:
    execution = stage.execution
    branch = place.branch
    if stage.order.input_names:
        branch += (make_key(stage.order.input_names[which]),)
    elif len(stage.inputs) > 1:
        branch += (which,)
    # The number of its items depends on the data, as a filter's does.
    has_no_count = stage.output.items_left is unknown_length and not execution.collective
    return place._replace(
        branch=branch,
        replayed=place.replayed or stage.order.replays,
        mapped=not stage.execution.transfers and (place.mapped or stage.output.mapped),
        repeated=place.repeated or stage.output.repeats > 0,
        held=execution.holds or execution.buffer > 0 or (place.held and not execution.copies),
        promised=place.promised and execution.one_for_one,
        read_ahead=place.read_ahead + execution.buffer,
        one_for_one=place.one_for_one and execution.one_for_one,
        before_split=place.before_split or stage.order.splits_by_count,
        drifts=place.drifts or stage.order.drifts or stage.order.skips or has_no_count,
    )


def name_of(thing: object) -> str:
    while isinstance(thing, functools.partial):
        thing = thing.func
    name = getattr(thing, "__name__", None)
    return name if isinstance(name, str) else type(thing).__name__
