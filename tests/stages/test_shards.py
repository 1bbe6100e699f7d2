import itertools
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefetch import DataLoader, Hosts, Pipeline
from tests.stages.support import run_for
from tests.support import read

SHARDS = 12


def numbers(shard):
    return Pipeline(range(100 * shard.index, 100 * shard.index + 3 + shard.index % 3))


def packed(shard):
    web = Pipeline(range(1, 200)).shuffle().for_host(shard).filter(lambda x: x % 5).repeat()
    code = Pipeline([1000, 2000]).flat_map(lambda n: range(n, n + 60)).for_host(shard).repeat()
    mixed = Pipeline.mix({"web": web, "code": code}).shuffle(4, seed=shard.index)
    skipping = mixed.map(lambda x: x // bool(x % 17), max_errors=10**6)
    noisy = skipping.random_map(lambda x, rng: {"t": [x] * int(rng.integers(1, 4))})
    return noisy.chunk(4).map(lambda row: row["t"])


def on_hosts(count, build, then=lambda items, _: items):
    return [
        then(Pipeline.from_shards(build, SHARDS, hosts=Hosts(index, count)), count)
        for index in range(count)
    ]


def gathered(states):
    return json.dumps({"version": 3, "hosts": list(states)})


def steps(pipelines, n, state=None):
    """Each step's items from all the hosts, and their gathered state."""
    heads, states = zip(*(run_for(pipeline, n, state) for pipeline in pipelines))
    return [sorted(itertools.chain(*step)) for step in zip(*heads)], gathered(states)


def test_a_host_takes_one_item_from_each_of_its_own_shards_in_turn():
    built = []

    def build(shard):
        built.append(shard)
        return numbers(shard)

    pipeline = Pipeline.from_shards(build, 6, hosts=Hosts(1, 2))
    assert built == [Hosts(index, 6) for index in (3, 4, 5)]
    expected = [300, 400, 500, 301, 401, 501, 302, 402, 502, 403, 503, 504]
    assert list(pipeline) == expected and len(pipeline) == len(expected)
    assert len(pipeline.iterate(run_for(pipeline, 5)[1])) == 7


@pytest.mark.parametrize("counts", [(2, 3, 1, 4), (1, 6, 6, 2)])
def test_global_batches_are_the_same_through_resumes_on_other_numbers_of_hosts(counts):
    def batched(rows, count):
        return rows.batch(2 * SHARDS // count).prefetch(2).take(99)

    expected, _ = steps(on_hosts(1, packed, batched), 3 * len(counts))
    got, state = [], None
    for count in counts:
        more, state = steps(on_hosts(count, packed, batched), 3, state)
        got += more
    assert got == expected


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 3, 4, 12]), st.integers(1, 2)), max_size=3))
def test_nothing_is_lost_or_repeated_wherever_the_hosts_stop(legs):
    got, state = [], None
    for count, items in legs:
        streams = [each.iterate(state) for each in on_hosts(count, numbers)]
        for host, stream in enumerate(streams):
            for _ in range(items + host % 2):
                got += [next(stream)] if len(stream) else []
        state = gathered(stream.state() for stream in streams)
    got += [x for each in on_hosts(6, numbers) for x in each.iterate(state)]
    assert sorted(got) == [x for index in range(SHARDS) for x in numbers(Hosts(index, SHARDS))]


@pytest.mark.parametrize(
    "later",
    [
        lambda items: items.repeat(2),
        lambda items: items.filter(lambda x: x >= 0).random_map(lambda x, _: x),
        lambda items: items.batch(1).sync_hosts("stop").map(np.ndarray.item),
    ],
)
def test_later_stages_that_hold_nothing_leave_the_number_of_hosts_free(later):
    def then(items, _):
        return later(items)

    heads, states = zip(*(run_for(each, 7) for each in on_hosts(2, numbers, then)))
    rest = [each.iterate(gathered(states)) for each in on_hosts(4, numbers, then)]
    assert sorted(itertools.chain(*heads, *rest)) == sorted(*on_hosts(1, numbers, then))


def test_a_mix_of_two_sets_of_shards_resumes_on_other_hosts():
    def build(index, count):
        hosts = Hosts(index, count)
        negative = Pipeline.from_shards(lambda s: numbers(s).map(lambda x: -1 - x), 6, hosts=hosts)
        return Pipeline.mix([Pipeline.from_shards(numbers, 6, hosts=hosts), negative], stop="all")

    heads, states = zip(*(run_for(build(index, 2), 9) for index in range(2)))
    rest = [build(index, 3).iterate(gathered(states)) for index in range(3)]
    assert sorted(itertools.chain(*heads, *rest)) == sorted(build(0, 1))


def test_a_state_that_lacks_a_shard_names_gather_state():
    _, state = run_for(on_hosts(2, numbers)[0], 4)
    with pytest.raises(ValueError, match="shards 0 to 5, but this host reads 4 to 7.*gather_state"):
        on_hosts(3, numbers)[1].iterate(state)
    assert next(on_hosts(3, numbers)[0].iterate(state)) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_a_later_stage_that_holds_items_ties_the_state_to_its_hosts(count, monkeypatch):
    def build(count):
        return on_hosts(count, numbers, lambda items, _: items.shuffle(3))

    heads, states = zip(*(run_for(each, 5) for each in build(count)))
    with pytest.raises(ValueError, match="shuffle or pack, into (the|its) build function"):
        build(3)[0].iterate(gathered(states))
    monkeypatch.setattr(jax, "process_count", lambda: count)
    for index, pipeline in enumerate(build(count)):
        monkeypatch.setattr(jax, "process_index", lambda index=index: index)
        assert heads[index] + list(pipeline.iterate(gathered(states))) == list(build(count)[index])


def test_a_gathered_state_survives_a_checkpoint_library():
    def as_dicts(value):
        if isinstance(value, list):
            value = {str(index): entry for index, entry in enumerate(value)}
        if isinstance(value, dict):
            return {key: as_dicts(value[key]) for key in sorted(value)}
        return np.asarray(value) if isinstance(value, int) else value

    state = gathered(run_for(each, 2)[1] for each in on_hosts(12, numbers))
    (pipeline,) = on_hosts(1, numbers)
    assert list(pipeline.iterate(as_dicts(json.loads(state)))) == list(pipeline.iterate(state))


def test_a_gathered_state_of_for_host_resumes_elsewhere_only_if_the_hosts_are_in_step():
    def build(count, later):
        return [later(Pipeline(range(24)).for_host(Hosts(i, count))) for i in range(count)]

    heads, states = zip(*(run_for(each, 3) for each in build(2, lambda p: p)))
    rest = [each.iterate(gathered(states)) for each in build(3, lambda p: p)]
    assert sorted(itertools.chain(*heads, *rest)) == [*range(24)]
    filtered = build(2, lambda p: p.filter(lambda x: x % 4))
    with pytest.raises(ValueError, match="positions of 2 hosts.*from_shards"):
        filtered[0].iterate(gathered(run_for(each, 3)[1] for each in filtered))


def test_a_loader_in_a_shard_has_one_seed_on_any_host():
    def build(shard):
        return DataLoader(range(100 * shard.index, 100 * shard.index + 9), None, shuffle=True)

    alone = read(Pipeline.from_shards(build, 2, hosts=Hosts(1, 2)))
    assert alone == read(Pipeline.from_shards(build, 2))[1::2]


def test_bad_arguments():
    with pytest.raises(ValueError, match="5 hosts cannot share num_shards=12.*15"):
        on_hosts(5, numbers)
    with pytest.raises(TypeError, match="must be an iterable.*not NoneType"):
        Pipeline.from_shards(lambda _: None, 2)
    with pytest.raises(TypeError, match="hosts must be"):
        Pipeline.from_shards(numbers, 2, hosts=2)
    with pytest.raises(ValueError, match=r"from_shards\(12\).*from_shards\(6\)"):
        Pipeline.from_shards(numbers, 6).iterate(run_for(*on_hosts(1, numbers), 1)[1])
