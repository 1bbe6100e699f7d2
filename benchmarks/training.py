"""Times a real training step under each runner, in a loop that runs ahead and in one that waits."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import devices, harness
from benchmarks.harness import OURS, Column, Figures, Source
from examples import model

AHEAD = Column("Runs ahead, ms a step", more_is_better=False)
WAITS = Column("Waits, ms a step", more_is_better=False)
NO_STEP = Column("No step, ms a batch", more_is_better=False)

CLASSES = 10
_MOST_QUEUED = 4  # Steps, in the loop that runs ahead.
_LEAD_IN = 7  # Untimed steps, in which the queue fills and the buffers settle.
_LEAST_STEPS = 8


class Trainer:
    """Takes steps of `update(state, batch) -> (state, loss)` under pmap.

    Each device trains its own replica, since simulated devices can deadlock on queued collectives.
    """

    def __init__(self, update: Callable[[Any, Any], tuple[Any, jax.Array]], state: Any) -> None:
        count = jax.local_device_count()
        self._update = jax.pmap(update, devices.AXIS, donate_argnums=0)
        self._state = devices.put(jax.tree.map(lambda x: np.stack([np.asarray(x)] * count), state))

    def step(self, batch: Any) -> jax.Array:
        self._state, loss = self._update(self._state, batch)
        return loss


def key() -> jax.Array:
    return jax.random.key(0, impl="rbg")  # The default kind takes seconds to compile.


def light_model(features: Callable[[Any], tuple[jax.Array, jax.Array]], width: int) -> Trainer:
    """Two layers with momentum. `features(batch)` gives rows of `width` numbers, and labels."""

    def update(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        inputs, labels = features(batch)

        def loss(params: Any) -> jax.Array:
            return model.cross_entropy(model.apply(params, inputs), labels).mean()

        value, grads = jax.value_and_grad(loss)(state["params"])
        return model.update(state, grads, 0.01), value

    first = jax.jit(lambda: model.start(model.init(key(), width, CLASSES, hidden=32)))
    return Trainer(update, first())


def light_image_model(side: int) -> Trainer:
    """It reads every pixel, in a mean over the image's height."""

    def features(batch: Any) -> tuple[jax.Array, jax.Array]:
        images, labels = batch
        # A matrix product would need scratch memory, and its page faults would swamp the figures.
        return images.reshape(len(images), side, side * 3).mean(axis=1), labels

    return light_model(features, side * 3)


class Loops(NamedTuple):
    """What to time, and for at least how many seconds each."""

    trainer: Trainer
    seconds: float
    also_without_step: bool = False


def workload(
    title: str,
    loops: Loops,
    *,
    ours: Mapping[str, Source],
    peers: Mapping[str, Source],
    by_hand: Mapping[str, Source],
    checked_batches: int,
    rounds: int,
    compared: Sequence[str] = (OURS,),
    with_baseline: Sequence[str] = (OURS,),
) -> harness.Workload:
    """Every runner gives batches on the devices for ever."""

    @functools.cache
    def one_batch() -> Any:
        with harness.opened(ours[OURS]) as batches:
            return next(batches)

    def resident() -> Iterator[Any]:
        return itertools.repeat(one_batch())

    def digest(source: Source) -> int | None:
        with harness.opened(source) as batches:
            for batch in itertools.islice(batches, 2):  # Compiles for this runner's layout.
                loops.trainer.step(batch).block_until_ready()
        return None if source is resident else devices.checksum(source, checked_batches)

    def measure(source: Source) -> Figures:
        step = loops.trainer.step
        with harness.opened(source) as batches:
            time = functools.partial(_milliseconds, batches, seconds=loops.seconds)
            figures = {
                AHEAD.name: time(step, most_queued=_MOST_QUEUED, lead_in=_LEAD_IN),
                WAITS.name: time(step, most_queued=0, lead_in=2),  # They have settled by now.
            }
            if loops.also_without_step:
                figures[NO_STEP.name] = time(_first_leaf, most_queued=0, lead_in=_LEAD_IN)
        return figures

    return harness.Workload(
        title,
        [AHEAD, WAITS, NO_STEP] if loops.also_without_step else [AHEAD, WAITS],
        ours,
        peers,
        {**by_hand, "The batch is already there": resident},
        measure,
        digest,
        rounds,
        compared,
        with_baseline,
    )


def _milliseconds(
    batches: Iterator[Any],
    step: Callable[[Any], jax.Array],
    most_queued: int,
    lead_in: int,
    seconds: float,
) -> float:
    """The queue is as full when the clock stops as when it starts, so neither end waits for it."""
    queued: collections.deque[jax.Array] = collections.deque()

    def advance() -> None:
        queued.append(step(next(batches)))
        if len(queued) > most_queued:
            queued.popleft().block_until_ready()

    for _ in range(lead_in):
        advance()
    mean = harness.seconds_per_call(advance, _LEAST_STEPS, seconds)
    jax.block_until_ready(list(queued))
    return mean * 1e3


def _first_leaf(batch: Any) -> jax.Array:
    return jax.tree.leaves(batch)[0]
