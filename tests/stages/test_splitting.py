import pathlib

import numpy as np
import pytest

from prefetch import DataLoader, Hosts, Pipeline
from prefetch._stages.splitting import SequenceLog
from tests.loader.support import Records
from tests.stages.support import run_for
from tests.support import read


@pytest.mark.parametrize(
    "shuffled",
    [
        lambda: Pipeline(range(8)).shuffle(8),
        lambda: Pipeline.mix([Pipeline(range(4)), Pipeline(range(4, 8))], stop="all"),
        lambda: Pipeline.per_epoch(lambda epoch: np.roll(range(8), epoch)),
        lambda: DataLoader(range(8), None, True),
    ],
)
def test_a_second_run_that_splits_a_shuffle_must_name_its_epoch(shuffled):
    shares = [shuffled().for_host(Hosts(i, 2)) for i in range(2)]
    list(shares[0])
    with pytest.raises(ValueError, match=r"must name its epoch.*iterate\(epoch=n\)"):
        list(shares[0])
    assert sorted(x for share in shares for x in share.iterate(epoch=1)) == [*range(8)]
    alone = shuffled().for_host(Hosts(0, 1))
    assert list(alone) != list(alone)


def failing_on(*bad):
    return lambda x: x // (x not in bad)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("bad", [[(3,), ()], [(), (3,)], [(3, 4), (3, 4)], [(0, 1, 2), (9,)]])
def test_a_skip_in_a_map_before_for_host_moves_no_other_item(bad, workers):
    def build(host):
        records = Pipeline(lambda: iter(range(13))).filter(lambda x: x != 12)
        parsed = records.map(failing_on(*bad[host]), max_errors=3, workers=workers)
        return parsed.prefetch().map(abs).for_host(Hosts(host, 2)).shuffle(2)

    for host in range(2):
        whole = list(build(host))
        assert sorted(whole) == [x for x in range(host, 12, 2) if x not in bad[host]]
        for position in range(len(whole)):
            head, state = run_for(build(host), position)
            assert head + list(build(host).iterate(state)) == whole


SKIPS_THAT_MOVE_ITEMS = {
    "filter": lambda p: p.map(failing_on(5), max_errors=1).filter(lambda _: True),
    "flat_map": lambda p: p.flat_map(lambda x: [failing_on(5)(x)], max_errors=1),
    "input": lambda p: p.flat_map(lambda x: Pipeline([x]).map(failing_on(5), max_errors=1)),
}


@pytest.mark.parametrize("skipping", SKIPS_THAT_MOVE_ITEMS.values(), ids=SKIPS_THAT_MOVE_ITEMS)
def test_any_other_skip_before_for_host_fails_after_the_items_before_it(skipping):
    got = []
    with pytest.raises(ZeroDivisionError, match="Put for_host before"):
        got.extend(skipping(Pipeline(range(9))).for_host(Hosts(1, 2)))
    assert got == [1, 3]
    assert len(list(skipping(Pipeline(range(9))).for_host(Hosts(0, 1)))) == 8


DRIFTS = {
    "filter": lambda p: p.filter(lambda x: x % 5),
    "repeat": lambda p: p.repeat(2),
    "max_errors": lambda p: p.map(abs, max_errors=1),
    "concat": lambda p: Pipeline.concat([p, Pipeline([0])]),
}


@pytest.mark.parametrize("later", DRIFTS.values(), ids=DRIFTS)
def test_another_hosts_state_is_refused_where_the_hosts_may_be_out_of_step(later):
    def build(index, count):
        return later(Pipeline(range(21)).for_host(Hosts(index, count))).batch(2)

    head, state = run_for(build(0, 2), 2)
    assert head + read(build(0, 2).iterate(state)) == read(build(0, 2))
    for other in (build(1, 2), build(0, 3)):
        with pytest.raises(ValueError, match="from host 0 of 2.*gather_state"):
            other.iterate(state)
        assert read(other.iterate(state, strict=False))


SPLIT = {
    "list": lambda data: Pipeline(list(range(len(data)))).map(data.__getitem__),
    "dataset": Pipeline,
    "buffered": lambda data: Pipeline(data).prefetch(),
    "loader": lambda data: DataLoader(data, None, True, num_workers=2, processes=False),
    "batches": lambda data: DataLoader(data, 2, True),
}


@pytest.mark.parametrize("build", SPLIT.values(), ids=SPLIT)
@pytest.mark.parametrize("n", [0, 2, 13])
def test_for_host_reads_nothing_of_the_other_hosts_indexed_data(build, n):
    everything = read(build(Records(n)))
    for index in range(3):
        data = Records(n)
        pipeline = build(data).for_host(Hosts(index, 3))
        own = read(pipeline)
        assert own == everything[index::3] and len(pipeline) == len(own)
        assert sorted(data.reads) == sorted(i for item in own for i in np.ravel(item["i"]))


@pytest.mark.parametrize("source", [range(40), lambda: iter(range(40))], ids=["indexed", "stream"])
def test_a_split_by_record_resumes_on_another_number_of_hosts(source):
    runs = [run_for(Pipeline(source).for_host(Hosts(i, 2)).batch(3), 2) for i in range(2)]
    got = [x for head, _ in runs for batch in head for x in batch]
    for index in range(3):
        pipeline = Pipeline(source).for_host(Hosts(index, 3)).batch(3)
        got += [x for batch in read(pipeline.iterate(runs[index % 2][1])) for x in batch]
    assert sorted(got) == list(range(40))


def test_a_split_by_file_resumes_only_on_its_own_host():
    def build(hosts):
        return Pipeline(range(9)).for_host(hosts).interleave(range)

    _, state = run_for(build(Hosts(0, 2)), 3)
    for hosts in (Hosts(1, 2), Hosts(0, 3)):
        with pytest.raises(ValueError, match="from host 0 of 2 to host.*start of an epoch"):
            build(hosts).iterate(state)
    with pytest.raises(ValueError, match="for_host"):
        DataLoader(range(4), None, hosts=Hosts(0, 2))


def test_hosts_make_their_own_draws_for_their_own_items():
    hosts = [Pipeline(range(8)).for_host(Hosts(i, 2)) for i in range(2)]
    assert len({x for p in hosts for x in p.random_map(lambda _, rng: rng.random())}) == 8


def checksums(items):
    queue = []
    list(SequenceLog(queue, "1", 0).logged((item, ()) for item in items))
    return queue


def test_a_late_swap_or_a_missing_file_shows_and_another_folder_does_not():
    names = [f"/data/part-{letter}" for letter in "abcdefghijk"]
    expected = checksums(names)
    assert [items for _, _, items, _ in expected] == [1, 2, 4, 8, -1]
    assert checksums(pathlib.Path("/mnt/host", name[1:]) for name in names) == expected
    for other in ([*names[:9], names[10], names[9]], names[:10]):
        assert checksums(other)[:4] == expected[:4] and checksums(other)[4] != expected[4]


def test_arrays_are_compared_at_first_and_then_only_counted():
    arrays = [np.full(2, i) for i in range(300)]
    expected = checksums(arrays)
    assert checksums([*arrays[:299], None]) == expected != checksums(arrays[:299])
    assert checksums(arrays[::-1])[0] != expected[0]
