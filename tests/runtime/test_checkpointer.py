import jax
import pytest

from prefetch import DataLoader, Pipeline, prefetch_to_device, py_prefetch
from tests.runtime.support import loader, state_after
from tests.support import Tracked, read


def test_a_plain_calls_state_resumes_in_a_pipeline():
    assert list(Pipeline(Tracked(3)).iterate(state_after(py_prefetch(Tracked(3)), 1))) == [1, 2]
    loader = DataLoader(range(24), 8, True)
    list(loader)
    stream = prefetch_to_device(loader, sharding=jax.devices()[0])
    next(stream)
    assert read(DataLoader(range(24), 8, True).iterate(stream.state())) == read(stream)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (loader(n=21).shuffle(4), "length=20.*length=21"),
        (loader(seed=1).shuffle(4), "seed=0.*seed=1"),
        (loader(drop_last=True).shuffle(4), "drop_last=False.*drop_last=True"),
        (loader(shuffle=False).shuffle(4), "shuffle=True.*shuffle=False"),
        (loader().shuffle(5), r"shuffle\(4.*shuffle\(5"),
        (loader().shuffle(4, seed=1), "seed=0.*seed=1"),
        (loader(), "this pipeline has nothing"),
        (loader().shuffle(4).repeat(), "has nothing where this pipeline has repeat"),
        (Pipeline(range(20)).shuffle(4), "source"),
    ],
)
def test_a_state_from_another_recipe_is_refused_with_the_reason(other, reason):
    state = state_after(loader().shuffle(4), 3)
    with pytest.raises(ValueError, match=f"another pipeline.*{reason}"):
        other.prefetch().iterate(state)


def test_the_counts_of_take_and_repeat_may_grow():
    state = state_after(loader().repeat(1).take(5), 5)
    assert read(loader().repeat(2).take(15).iterate(state)) == read(loader().repeat(2))[5:15]


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (lambda: py_prefetch(iter([1])), "one-shot iterator.*factory"),
        (lambda: py_prefetch(py_prefetch([1])), "one-shot"),
        (lambda: iter(Pipeline.mix([Pipeline([1]), Pipeline({"a"})])), "a set"),
        (lambda: iter(DataLoader([1], sampler=iter([0]))), "one-shot"),
    ],
)
def test_a_stream_that_cannot_be_resumed_says_so(stream, reason):
    with pytest.raises(ValueError, match=f"cannot be resumed.*{reason}"):
        stream().state()
