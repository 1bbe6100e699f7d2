"""Draws items from several pipelines, by weight."""

import itertools
from bisect import bisect_right
from collections.abc import Sequence

from prefetch._runtime.scope import Scope
from prefetch._runtime.stage import Cursor, Pairs, Stage
from prefetch._stages.draws import draw, make_key


def mix(inputs: Sequence[Stage], weights: Sequence[float], seed: int, stop: str) -> Stage:
    ordinal = sum(stage.random_stages() for stage in inputs)
    shares = [weight / sum(weights) for weight in weights]

    def run(scope: Scope, cursor: Cursor) -> Pairs:
        # An input that has ended, or has no weight, has None for a cursor.
        start = (cursor[0], 0, [cursor if share else None for share in shares])
        epoch, drawn, cursors = cursor[1] if cursor[1:] else start
        live = {i: scope.open(each, i) for i, each in enumerate(cursors) if each}
        key = make_key("mix", seed, ordinal, scope.branch, epoch)

        def mixed(latest: int, drawn: int, cursors: list[Cursor | None]) -> Pairs:
            while live:
                choices = list(live)
                *edges, total = itertools.accumulate(shares[i] for i in choices)
                while True:
                    i = choices[bisect_right(edges, draw(key, drawn) / 2**64 * total)]
                    drawn += 1
                    if (pair := next(live[i], None)) is None:
                        break
                    cursors[i], latest = pair[1], max(latest, pair[1][0])
                    yield pair[0], (latest, (epoch, drawn, tuple(cursors)))
                if stop == "first":
                    return
                cursors[i] = None
                del live[i]

        return mixed(cursor[0], drawn, list(cursors))

    def length() -> float | None:
        lengths = [stage.length() for stage, share in zip(inputs, shares) if share]
        known = [n for n in lengths if n is not None]
        exact = stop == "all" or len(known) == 1 or min(known, default=0) == float("inf")
        return sum(known) if exact and len(known) == len(lengths) else None

    order = f"mix([{', '.join(f'{share:.12g}' for share in shares)}], seed={seed}, stop={stop})"
    return Stage("mix", run, tuple(inputs), length, order, random=True)
