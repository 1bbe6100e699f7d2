import pytest

from prefetch import Pipeline
from tests.stages.support import run_for


def test_zip_keeps_each_inputs_epoch_and_position():
    epochs = Pipeline.per_epoch(lambda epoch: [epoch] * 2)
    pipeline = Pipeline.zip([epochs.repeat(3), Pipeline.per_epoch(lambda epoch: [epoch] * 6)])
    assert list(pipeline) == [(0, 0), (0, 0), (1, 0), (1, 0), (2, 0), (2, 0)]
    assert next(iter(pipeline)) == (3, 3)


@pytest.mark.parametrize(("lengths", "short", "long"), [((2, 3), 0, 1), ((3, 2), 1, 0)])
def test_zip_refuses_unequal_lengths_unless_told_not_to(lengths, short, long):
    inputs, got = [Pipeline(range(n)) for n in lengths], []
    with pytest.raises(ValueError, match=f"Input {short} of zip has ended, but input {long}"):
        got.extend(Pipeline.zip(inputs))
    assert got == list(Pipeline.zip(inputs, strict=False)) == [(0, 0), (1, 1)]


def test_concat_reads_each_input_in_the_runs_epoch():
    def tagged(tag):
        return Pipeline.per_epoch(lambda epoch: [(tag, epoch)])

    both = Pipeline.concat([tagged("a").repeat(2), tagged("b")])
    assert list(both.iterate(epoch=3)) == [("a", 3), ("a", 4), ("b", 3)]
    assert list(both) == [("a", 5), ("a", 6), ("b", 5)]
    with pytest.raises(ValueError, match="concat needs a list"):
        Pipeline.concat([])


def test_a_replay_of_concat_ends_each_input_where_it_had_ended():
    def build(n):
        return Pipeline.concat([Pipeline(range(9)).take(n), Pipeline(range(20, 40))]).shuffle(8)

    head, state = run_for(build(5), 2)
    assert head + list(build(7).iterate(state)) == list(build(5))
