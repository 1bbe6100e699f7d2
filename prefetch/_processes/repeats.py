"""Warns, once for each recipe, of random draws that are not what the program meant."""

import warnings
from collections.abc import Sequence

_MOST_STATES = 2**14


class DrawWarnings:
    def __init__(self) -> None:
        self._said: set[str] = set()
        self._records: dict[bytes, str] = {}  # Each move of a generator, and what made it.

    def note_lost_seeds(self, stage: str, generators: Sequence[str]) -> None:
        if generators:
            self._warn(
                "seed",
                f"worker_init_fn seeds {' and '.join(generators)}, which has no effect on the "
                f"records of {stage}: a worker process seeds the global generators for each "
                "record, from the loader's seed, the epoch and the index. Pass seed=n instead.",
            )

    def note_draws(self, stage: str, draws: Sequence[tuple[bytes, str]]) -> None:
        if len(self._records) > _MOST_STATES:
            self._records.clear()
        for state, record in draws:
            earlier = self._records.setdefault(state, record)
            if earlier != record:
                self._warn(
                    "repeat",
                    f"In {stage}, {earlier} and {record} got the same random draws. Each worker "
                    "process, in each epoch, has a copy of a generator that your object owns. Draw "
                    "from np.random, random or torch, which are seeded for each record, or from "
                    "the generator that `transform` or `random_map` gives you.",
                )

    def _warn(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
