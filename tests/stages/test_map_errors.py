import json

import pytest

from prefetch import Pipeline

RECORDS = [{"__key__": f"cats/{i}", "jpg": b"\xff" * 10**6, "i": i} for i in range(6)]


def decode(record, rng=None):
    return 6 // (record["i"] - 4)


@pytest.mark.parametrize("stage", [Pipeline.map, Pipeline.random_map])
@pytest.mark.parametrize(
    "options",
    [{}, {"workers": 2}, pytest.param({"processes": True}, marks=pytest.mark.subprocess)],
)
def test_an_error_names_the_stage_and_the_item(stage, options):
    with pytest.raises(ZeroDivisionError) as caught:
        list(stage(Pipeline(RECORDS), decode, **options))
    notes = " ".join(caught.value.__notes__)
    assert "map(decode)" in notes and "'cats/4'" in notes and "item 4 " in notes
    assert len(notes) < 2000


@pytest.mark.parametrize("workers", [0, 2])
def test_a_skip_in_random_map_moves_no_other_items_numbers_and_resumes(workers):
    def noisy(record, rng, fails=True):
        if fails:
            decode(record)
        return record["i"], int(rng.integers(2**30))

    def build():
        return Pipeline(RECORDS).random_map(noisy, workers=workers, max_errors=1).shuffle(3)

    clean = list(Pipeline(RECORDS).random_map(lambda record, rng: noisy(record, rng, False)))
    whole = list(build())
    assert sorted(whole) == clean[:4] + clean[5:]
    for count in range(len(whole)):
        stream = iter(build())
        head = [next(stream) for _ in range(count)]
        assert head + list(build().iterate(json.dumps(stream.state()))) == whole


def test_a_failed_stream_says_so_from_the_second_time_on(caplog):
    stream = iter(Pipeline(RECORDS[4:]).map(decode).prefetch())
    for has_said in (False, True, True):
        with pytest.raises(ZeroDivisionError) as caught:
            next(stream)
        assert ("has failed" in caught.value.__notes__[-1]) == has_said
    assert "max_errors" in caught.value.__notes__[-1] and caplog.text.count("has failed") == 1
