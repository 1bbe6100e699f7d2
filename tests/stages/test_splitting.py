import numpy as np
import pytest

from prefetch import DataLoader, Hosts, Pipeline
from tests.loader.support import Records
from tests.stages.support import run_for
from tests.support import read


def test_hosts_that_may_have_come_apart_are_warned():
    files = Pipeline(range(8)).shuffle(8).for_host(Hosts(0, 2))
    list(files), list(files), next(iter(files))
    with pytest.warns(RuntimeWarning, match=r"cut short.*iterate\(epoch=n\)"):
        list(files)
    records = Pipeline(lambda: iter(range(8))).map(lambda x: 1 / x, max_errors=1)
    with pytest.warns(RuntimeWarning, match="before for_host has skipped"):
        list(records.for_host(Hosts(0, 2)))


SPLIT = {
    "list": lambda data: Pipeline(list(range(len(data)))).map(data.__getitem__),
    "dataset": Pipeline,
    "buffered": lambda data: Pipeline(data).prefetch(),
    "loader": lambda data: DataLoader(data, None, True, num_workers=2),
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
