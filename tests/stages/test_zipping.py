import pytest

from prefetch import Pipeline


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
