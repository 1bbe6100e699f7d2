"""The recipes behind the saved states. Never edit one, or its saved states: add another."""

import fsspec
import numpy as np

from prefetch import DataLoader, Hosts, Pipeline, read


def numbers():
    return Pipeline(lambda: range(12))


def noisy(x, rng):
    # The raw bits, which unlike NumPy's distributions are the same in every version.
    return x + 100 * (rng.bit_generator.random_raw() % 100)


RECIPES = {
    "source": lambda: numbers().prefetch(),
    "list": lambda: Pipeline(list(range(7))).batch(2, pad_last=True),
    "random_map, repeat, take": lambda: numbers().random_map(noisy, seed=4).repeat().take(15),
    "shuffle": lambda: numbers().shuffle(5, seed=1).repeat(2),
    "bucket": lambda: numbers().bucket(lambda x: x % 3, [1, 2], [3, 2]),
    "pack": lambda: numbers().map(lambda x: {"t": [x] * (x % 5)}).pack(6).map(lambda r: r["t"]),
    "pack, in blocks": lambda: (
        Pipeline(range(400))
        .map(lambda x: {"t": [x] * (1 + x % 2)})
        .pack(2)
        .map(lambda r: r["t"][0])
    ).batch(70),
    "mix": lambda: Pipeline.mix([numbers().shuffle(3), Pipeline([-1, -2])], [2, 1], stop="all"),
    "loader": lambda: DataLoader(range(11), 3, True, seed=5, transform=noisy).repeat(2),
    "large loader": lambda: DataLoader(
        range(10**6), 4, True, hosts=Hosts(1, 2), drop_last=True
    ).take(6),
    "sampler": lambda: DataLoader(range(9), 2, sampler=[8, 1, 5, 2, 2, 0, 7]),
    "iterable loader": lambda: DataLoader(lambda: range(9), 2, transform=noisy),
    "sync_hosts": lambda: numbers().batch(3, pad_last=True).sync_hosts(),
}


class Recovering:
    """It fails on 3 only in the run that saved the states."""

    fails = False

    def __call__(self, x):
        return x // (x != 3 or not self.fails)


class Bookmarked:
    count = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return self.count

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


class Rotating:
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return ((i + self.epoch) % 3 for i in range(5))


def tokens(x):
    return {"t": [x] * x}


def shard(x):
    return Pipeline(range(10 * x, 11 * x)).shuffle(2).random_map(noisy)


def totals(items, total):
    for _, item in zip(range(4), items):
        total += item
        yield total
    return total


def unseeded_loaders():
    for _ in range(3):
        yield from DataLoader(range(6), 2, shuffle=True)


def zipped_loaders():
    first, second = (DataLoader(range(8), 2, shuffle=True) for _ in range(2))
    return Pipeline(lambda: zip(first, second))


class EagerTensor:
    """Like TensorFlow's, whose values no attribute holds."""

    __module__ = "tensorflow.python.framework.ops"
    __slots__ = ()


def tensor(*values):
    methods = {"__array__": lambda *_, **__: np.array(values), "__slots__": ()}
    return type("EagerTensor", (EagerTensor,), {**methods, "__module__": EagerTensor.__module__})()


class Unsplit:
    def __iter__(self):
        return iter(range(11))


RECIPES_SINCE_2 = {
    "skips": lambda: numbers().map(Recovering(), max_errors=1).shuffle(8).take(10),
    "flat_map": lambda: numbers().take(5).flat_map(range),
    "interleave": lambda: numbers().take(6).interleave(shard, 2, block=2).shuffle(3),
    "zip, for_host": lambda: Pipeline.zip([numbers(), numbers().shuffle(3)]).for_host(Hosts(1, 2)),
    "chunk": lambda: numbers().map(tokens).chunk(9).map(lambda r: r["t"]),
    "split": lambda: numbers().map(tokens).pack(5, overflow="split").map(lambda r: r["t"]),
    "cache": lambda: Pipeline.per_epoch(lambda e: range(e, e + 4)).cache().repeat(2),
    "stack": lambda: numbers().batch(2, pad_last=True).stack(2).shuffle(2),
    "schedule": lambda: Pipeline.mix([numbers(), numbers()], lambda n: [5, n]).shuffle(3),
    "own_state": lambda: Pipeline(Bookmarked(), own_state=True).take(9),
    "weights": lambda: DataLoader(range(9), 2, weights=range(9), transform=noisy),
    "set_epoch, repeats": lambda: DataLoader(
        range(3), 2, sampler=Rotating(), transform=noisy
    ).repeat(2),
    "pipeline from a factory": lambda: Pipeline(lambda: numbers().shuffle(3)).shuffle(4),
    "input with set_epoch": lambda: Pipeline([0]).flat_map(lambda _: Rotating()).repeat(3),
    "apply": lambda: numbers().shuffle(3).apply(totals, 0),
    "unbatch, skip": lambda: numbers().skip(1).batch(5).unbatch().skip(2),
    "own state, held from its first item": lambda: (
        Pipeline(Bookmarked(), own_state=True).cache().take(9)
    ),
    "concat": lambda: Pipeline.concat([numbers().take(4), numbers().shuffle(3)]),
    "named mix": lambda: Pipeline.mix({"a": numbers(), "b": numbers().shuffle(3)}).shuffle(2),
    "unseeded loaders from a factory": lambda: Pipeline(unseeded_loaders).repeat(2),
    "unseeded loaders as inputs": lambda: Pipeline([4, 5]).interleave(
        lambda n: Pipeline.zip([DataLoader(range(n), None, True) for _ in range(2)])
    ),
    "unseeded loaders within a factory": zipped_loaders,
    "a skip before for_host": lambda: (
        numbers().map(lambda x: x // bool(x % 5), max_errors=3).for_host(Hosts(1, 2)).repeat(2)
    ),
    "tensors": lambda: Pipeline(lambda: (tensor(i, -i) for i in range(12))).map(np.asarray),
    "tensors as inputs": lambda: (
        Pipeline([3, 4]).flat_map(lambda n: map(tensor, range(n))).map(np.asarray)
    ),
    "skip over a bad batch": lambda: (
        DataLoader(range(9), 2, transform=lambda x, _: x // (x > 1), max_errors=2).skip(2).repeat(2)
    ),
    "an error that ends an iterable": lambda: DataLoader(
        lambda: map((12).__floordiv__, [1, 2, 3, 4, 0]), 2, max_errors=1
    ),
    "worker_init_fn": lambda: DataLoader(Unsplit(), 2, num_workers=2, worker_init_fn=abs),
}


def in_shard(hosts):
    own = numbers().for_host(hosts).repeat().shuffle(3, seed=hosts.index).random_map(noisy)
    return own.map(lambda x: {"t": [x] * (1 + x % 3)}).chunk(4).map(lambda row: row["t"])


def sharded(hosts):
    return Pipeline.from_shards(in_shard, 6, hosts=hosts).batch(6 // hosts.count).take(4)


def files():
    for name in "abc":
        lines = "".join(f'{{"x": "{name}{i}"}}\n' for i in range(4))
        fsspec.filesystem("memory").pipe(f"saved/{name}.jsonl", lines.encode())
    return read("memory://saved/*.jsonl", shuffle_files=True, cycle=2)


RECIPES_SINCE_3 = {
    "from_shards": lambda: sharded(Hosts(1, 2)),
    "full shuffle": lambda: Pipeline(range(12)).skip(2).shuffle(seed=3).repeat(2),
    "large full shuffle": lambda: Pipeline(range(10**6)).shuffle().for_host(Hosts(1, 2)).take(6),
    "default seeds": lambda: Pipeline.zip([DataLoader(range(6), None, True) for _ in range(2)]),
    "wide mix": lambda: Pipeline.mix([Pipeline([i]) for i in range(18)], stop="all").shuffle(2),
    "read": lambda: files().shuffle(3),
    "pack by key": lambda: (
        numbers()
        .map(lambda x: {"a": [x] * (1 + x % 3), "b": [x]})
        .pack({"a": 5, "b": 2})
        .map(lambda row: row["a"])
    ),
    "random_map skips": lambda: (
        numbers().random_map(lambda x, rng: noisy(x, rng) // bool(x % 5), max_errors=3).shuffle(4)
    ),
    "skip after repeat": lambda: DataLoader(range(6), 2, True, seed=1).repeat(3).skip(4),
}
