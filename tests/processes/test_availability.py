import pytest

from prefetch import DataLoader, Pipeline

BAD_CALLS = {
    "processes must be True or False": lambda: DataLoader([1], processes=4),
    'integer or "auto"': lambda: Pipeline([1]).map(abs, workers="all"),
    "worker_init_args.*auto": lambda: DataLoader(
        [1], num_workers="auto", worker_init_fn=print, worker_init_args=[()]
    ),
}


@pytest.mark.subprocess
@pytest.mark.parametrize(("message", "call"), BAD_CALLS.items(), ids=BAD_CALLS)
def test_a_bad_argument_fails_at_the_call(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
