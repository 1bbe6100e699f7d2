import copy
import gc
import pickle

import jax
import pytest

from prefetch import DataLoader, Hosts, Pipeline, py_prefetch
from prefetch._state import default_seeds
from tests.stages.support import run_for
from tests.support import read

pytestmark = pytest.mark.default_seeds

N = 12


@pytest.fixture(autouse=True)
def new_program():
    default_seeds._of_program.clear()
    return default_seeds._of_program.clear


def shuffled(**options):
    return DataLoader(range(N), None, True, **options)


def orders(*seeds, epoch=0):
    return [x for seed in seeds for x in shuffled(seed=seed).iterate(epoch=epoch)]


def seed_of(loader):
    return loader.iterate(epoch=0).state()["recipe"][-1]


def test_each_loader_that_shuffles_weighs_or_transforms_takes_the_next_seed():
    loaders = [
        shuffled(),
        DataLoader(range(N)),
        shuffled(seed=7),
        DataLoader(range(N), weights=range(N)),
        shuffled(hosts=Hosts(0, 1)),
        DataLoader(range(N), transform=max),
    ]
    assert list(map(seed_of, loaders)) == [f"load(seed={seed})" for seed in (0, 0, 7, 1, 0, 2)]
    assert list(shuffled()) == orders(3)
    assert list(Pipeline(range(N)).shuffle(N)) == list(Pipeline(range(N)).shuffle(N, seed=0))


def test_a_loader_that_is_refused_takes_no_seed():
    with pytest.raises(ValueError, match="each set the order"):
        shuffled(sampler=[0])
    assert list(shuffled()) == orders(0)


def test_copies_and_assignments_keep_the_seed():
    _, loader, plain = shuffled(), shuffled(), DataLoader(range(N), None)
    loader.num_workers = 1
    for each in (pickle.loads(pickle.dumps(loader)), copy.copy(loader), copy.deepcopy(loader)):
        assert list(each.iterate(epoch=0)) == orders(1)
    assert list(loader.iterate(epoch=0)) == orders(1)
    plain.shuffle = True
    plain.prefetch_factor = 3
    assert list(plain) == orders(2)
    plain.seed = 9
    assert list(plain.iterate(epoch=0)) == orders(9)
    assert list(shuffled()) == orders(3)


def two_loaders(*_):
    for _ in range(2):
        yield from shuffled()


class TwoLoaders:
    __iter__ = two_loaders


CALLERS = {
    "factory": lambda: Pipeline(two_loaders).repeat(2),
    "eager factory": lambda: Pipeline(lambda: [*shuffled(), *shuffled()]).repeat(2).prefetch(),
    "per_epoch": lambda: Pipeline.per_epoch(two_loaders).repeat(2),
    "iterable": lambda: DataLoader(TwoLoaders(), None, num_workers=1).repeat(2),
    "flat_map": lambda: Pipeline([0, 1]).flat_map(two_loaders),
    "flat_map on threads": lambda: Pipeline([0, 1]).flat_map(two_loaders, workers=2),
    "flat_map on a pool": lambda: Pipeline([0, 1]).flat_map(two_loaders, workers="auto"),
}


@pytest.mark.parametrize("build", CALLERS.values(), ids=CALLERS)
def test_the_count_starts_again_in_each_call_of_a_pipelines_function(build):
    shuffled()
    assert list(build()) == orders(0, 1, 0, 1)
    for position in (3, N + 3, 3 * N + 3):
        head, state = run_for(build(), position)
        assert head + list(build().iterate(state)) == orders(0, 1, 0, 1)
    assert list(shuffled()) == orders(1)
    assert not default_seeds._calls


def test_inputs_that_take_turns_each_have_a_count():
    items = list(Pipeline([0, 1]).interleave(two_loaders))
    assert items[::2] == items[1::2] == orders(0, 1)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_that_a_map_builds_does_not_depend_on_the_others(workers):
    shuffled()
    assert (
        list(Pipeline([0, 1]).map(lambda _: list(shuffled()), workers=workers)) == [orders(0)] * 2
    )
    assert list(shuffled()) == orders(1)


def test_a_generator_object_goes_on_with_the_programs_count():
    assert [x for _ in range(2) for x in py_prefetch(two_loaders())] == orders(0, 1, 2, 3)


def test_a_states_seed_wins_and_later_loaders_count_on_from_it(new_program):
    for _ in range(5):
        shuffled()
    head, state = run_for(shuffled(), 4)
    new_program()
    loader = shuffled()
    before = iter(loader.repeat(2))
    assert head + list(loader.iterate(state)) == orders(5)
    assert list(loader.iterate(epoch=1)) == orders(5, epoch=1)
    assert list(before) == orders(0) + orders(0, epoch=1)
    assert list(shuffled()) == orders(6)
    with pytest.raises(ValueError, match="seed=5.*seed=0"):
        shuffled(seed=0).iterate(state)


def test_a_state_that_is_refused_leaves_the_seed_alone():
    loader = shuffled()
    with pytest.raises(ValueError, match="another pipeline"):
        loader.take(3).iterate(run_for(shuffled(), 1)[1])
    assert list(loader) == orders(0)


def test_each_loader_of_a_mix_gets_its_own_seed_back():
    def build():
        return Pipeline.mix({"a": shuffled(), "b": Pipeline.zip([shuffled(), shuffled()])})

    stream = iter(build())
    read(stream, 3)
    assert list(build().iterate(stream.state())) == list(stream)


def test_the_seed_stays_0_on_several_hosts(monkeypatch):
    shuffled()
    shares = [shuffled().map(abs).for_host(Hosts(i, 3)) for i in range(3)]
    assert list(map(list, shares)) == [orders(0)[i::3] for i in range(3)]
    loader = shuffled()
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    assert list(loader) == list(shuffled()) == orders(0)


class Generator:
    """Like torch's."""

    def __init__(self, seed):
        self.seed = seed

    def initial_seed(self):
        return self.seed


def test_loaders_that_share_a_generator_count_up_from_its_initial_seed():
    generator = Generator(40)
    assert [x for _ in range(3) for x in shuffled(generator=generator)] == orders(40, 41, 42)
    assert list(shuffled(generator=generator, hosts=Hosts(0, 1))) == orders(40)
    assert list(Pipeline(lambda: shuffled(generator=generator))) == orders(40)
    generator.seed = 70
    assert list(shuffled(generator=generator)) == orders(70)
    for _ in range(3):
        assert list(shuffled(generator=Generator(40))) == orders(40)
        gc.collect()
    assert list(shuffled()) == orders(0)
