import copy
import io
import pickle

import jax
import pytest
import tqdm

from prefetch import DataLoader, Pipeline, prefetch_to_device, py_prefetch
from tests.support import DEVICES


def test_len_and_tqdm_know_the_total_where_it_is_known():
    pipeline = Pipeline(range(10)).map(abs).batch(4).repeat(2).prefetch()
    stream = iter(pipeline)
    assert len(Pipeline([1]).repeat().take(7)) == 7
    for sized in (pipeline, stream):
        assert tqdm.tqdm(sized, file=io.StringIO()).total == 6
    next(stream)
    assert len(stream) == 5 == len(list(stream))
    for unsized in (Pipeline(list), pipeline.filter(bool), pipeline.repeat(), py_prefetch(list)):
        assert unsized and tqdm.tqdm(unsized, file=io.StringIO()).total is None


def test_repr():
    pipeline = Pipeline(range(3)).map(abs).prefetch()
    assert repr(pipeline) == "<Pipeline source(range) -> map(abs) -> prefetch>"
    stream = iter(pipeline)
    assert repr(stream).endswith("prefetch: 0 delivered>")
    list(stream)
    assert repr(stream).endswith("prefetch: 3 delivered>")


P = Pipeline([1])
BAD_CALLS = {
    "source": lambda: Pipeline(3),
    "buffer_size": lambda: py_prefetch(list, 0),
    "size must be an integer": lambda: P.prefetch(2.5),
    "size must be at least 0": lambda: prefetch_to_device([], -1),
    "timeout must be above": lambda: P.prefetch(timeout=float("nan")),
    "timeout must be a number": lambda: P.prefetch(timeout="1"),
    "timeout needs a thread": lambda: P.prefetch_to_device(0, timeout=1),
    "thread_name": lambda: py_prefetch(list, thread_name=1),
    "fn must be callable": lambda: P.map(None),
    "predicate": lambda: P.filter(3),
    "at most 1024": lambda: P.map(abs, workers=10**9),
    "num_workers must be at most": lambda: DataLoader([1], num_workers=1025),
    "workers must be an integer": lambda: P.map(abs, workers=True),
    "max_errors": lambda: P.map(abs, max_errors=-1),
    "seed": lambda: P.shuffle(2, seed=None),
    "n must be": lambda: P.take(-1),
    "epochs": lambda: P.repeat(-1),
    "epoch must": lambda: P.iterate(epoch=-1),
    "a state or an epoch": lambda: P.iterate({}, epoch=1),
    "drop_last=True or pad_last=True": lambda: P.batch(2, drop_last=True, pad_last=True),
    "mask_key has no effect": lambda: P.batch(2, mask_key="w"),
    "batch_size": lambda: P.pad_and_mask(0),
    "fill": lambda: P.pad_and_mask(2, fill="wrap"),
    "devices": lambda: P.shard(0),
    f"a count up to {DEVICES}": lambda: P.prefetch_to_device(devices=DEVICES + 1),
    "different devices": lambda: P.prefetch_to_device(devices=jax.devices()[:1] * 2),
    "not both": lambda: P.prefetch_to_device(devices=2, sharding=jax.P()),
    "Pass a Device": lambda: P.prefetch_to_device(sharding="data"),
    "needs a mesh": lambda: prefetch_to_device([], sharding=jax.P("data")),
    "sizes must increase": lambda: P.bucket(len, [4, 2], 1),
    "one for each size": lambda: P.bucket(len, [2, 4], [1]),
    "length": lambda: P.pack(0),
    "one or more pipelines": lambda: Pipeline.mix([]),
    "1 weights for 2": lambda: Pipeline.mix([P, P], [1]),
    "not negative": lambda: Pipeline.mix([P, P], [2, -1]),
    "not all 0": lambda: Pipeline.mix([P], [0]),
    "finite": lambda: Pipeline.mix([P], [float("nan")]),
    "stop must be": lambda: Pipeline.mix([P], stop="last"),
    "on_end": lambda: P.sync_hosts("drop"),
    "Make sync_hosts the last": lambda: P.sync_hosts().map(abs).prefetch(),
    r"map\(abs\) would run sync_hosts": lambda: P.sync_hosts().map(abs, workers=1),
    "prefetch_to_device would run": lambda: prefetch_to_device(P.sync_hosts()),
}


@pytest.mark.parametrize(("message", "call"), BAD_CALLS.items(), ids=BAD_CALLS)
def test_a_bad_argument_fails_at_the_call(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_chain_can_be_copied_but_a_stream_cannot():
    chain = Pipeline(range(9)).shuffle(9).prefetch()
    assert list(copy.deepcopy(chain)) == list(chain)
    stream = py_prefetch(range(3))
    next(stream)
    for clone in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match=r"pipeline.iterate\(state\)"):
            clone(stream)
    assert list(stream) == [1, 2]
