"""The recipes behind states_v1.json. Never edit one, or its saved states: add another."""

from prefetch import DataLoader, Hosts, Pipeline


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
