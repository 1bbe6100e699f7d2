"""Resume, beyond what the contract suite checks at every position of every stage."""

import itertools
import json
import random
import zlib

import jax
import numpy as np
import pytest

from prefetch import ArrayDataset, DataLoader, Pipeline, prefetch_to_device, py_prefetch
from prefetch._state.cursor import Position
from tests import saved_recipes, support
from tests.support import Tracked, read, via_json
from tests.test_loader import Records

SAVED = json.loads((support.ROOT / "tests" / "states_v1.json").read_text())
SAVED_2 = json.loads((support.ROOT / "tests" / "states_v2.json").read_text())


def state_after(pipeline, n):
    with iter(pipeline) as stream:
        read(stream, n)
        return via_json(stream.state())


@pytest.mark.parametrize("name", saved_recipes.RECIPES)
def test_states_of_format_1_resume_as_they_did(name):
    for saved in SAVED[name]:
        pipeline = saved_recipes.RECIPES[name]()
        assert via_json(read(pipeline.iterate(saved["state"]))) == saved["rest"]


@pytest.mark.parametrize("name", saved_recipes.RECIPES | saved_recipes.RECIPES_SINCE_2)
def test_states_of_format_2_resume_as_they_did(name):
    build = (saved_recipes.RECIPES | saved_recipes.RECIPES_SINCE_2)[name]
    for saved in SAVED_2[name]:
        assert via_json(read(build().iterate(saved["state"]))) == saved["rest"]


@pytest.mark.parametrize("name", saved_recipes.RECIPES)
def test_a_state_of_format_1_can_be_saved_again_at_once_or_later(name):
    build = saved_recipes.RECIPES[name]
    for saved, steps in itertools.product(SAVED[name], (0, 1)):
        with build().iterate(saved["state"]) as stream:
            head = read(stream, steps)
        assert via_json(head + read(build().iterate(via_json(stream.state())))) == saved["rest"]


def test_a_state_of_format_1_takes_a_new_batch_size_or_weights_unless_items_were_held():
    saved = SAVED["list"][0]["state"]
    assert read(Pipeline(list(range(7))).batch(5).iterate(saved)) == [[2, 3, 4, 5, 6]]
    saved = SAVED["mix"][0]
    inputs = [saved_recipes.numbers().shuffle(3), Pipeline([-1, -2])]
    assert sorted(Pipeline.mix(inputs, [1, 9], stop="all").iterate(saved["state"])) == sorted(
        saved["rest"]
    )
    held = {
        "version": 1,
        "recipe": ["source", "batch(2, drop_last=False)", "shuffle(2, seed=0)"],
        "epoch": 0,
        "position": [[0, [0], 0, 2, 0]],
    }
    held["checksum"] = f"{zlib.crc32(json.dumps(list(held.values())).encode()):08x}"
    with pytest.raises(ValueError, match="size from 2 to 3.*save again"):
        Pipeline(Tracked(9)).batch(3).shuffle(2).iterate(held)


def lists_as_dicts(value):
    if isinstance(value, list):
        return {str(i): lists_as_dicts(entry) for i, entry in reversed(list(enumerate(value)))}
    return value


@pytest.mark.parametrize("saved", [SAVED["mix"][1], SAVED_2["mix"][1]], ids=["1", "2"])
def test_a_state_may_come_back_as_text_or_with_its_lists_as_dicts(saved):
    state = saved["state"]
    text = json.dumps(state)
    as_dicts = {key: lists_as_dicts(value) for key, value in state.items()}
    for form in (text, text.encode(), np.array(text), as_dicts):
        assert list(saved_recipes.RECIPES["mix"]().iterate(form)) == saved["rest"]


def test_a_state_resumes_in_a_new_process_with_other_workers_and_devices():
    code = """
import json, sys, numpy as np, prefetch
def build(workers):
    options = {"num_workers": workers, "pad_last": True, "transform": lambda x, r: x + r.random()}
    loader = prefetch.DataLoader(range(50), 8, True, **options)
    return loader.shuffle(3).repeat(2).shard().prefetch_to_device(1 + workers)
def flat(stream):
    return [np.ravel(batch).tolist() for batch in stream]
"""
    here = {}
    exec(code, here)
    stream = iter(here["build"](0))
    read(stream, 5)
    resume = "print(flat(build(3).iterate(json.loads(sys.argv[1]))))"
    result = support.python("-c", code + resume, json.dumps(stream.state()), devices=2)
    assert json.loads(result.stdout) == here["flat"](stream)


def test_indexed_data_resumes_without_reading_what_was_delivered():
    dataset = Records(10)
    state = state_after(DataLoader(dataset, 3, True), 2)
    delivered, dataset.reads = dataset.reads, []
    list(DataLoader(dataset, 3, True, num_workers=2).iterate(state))
    assert sorted(delivered + dataset.reads) == list(range(10))


@pytest.mark.parametrize(
    "pipeline", [DataLoader(range(10**12), None), Pipeline(range(10**12))], ids=repr
)
def test_resume_far_in_takes_no_replay(pipeline):
    state = iter(pipeline)._recipe.save(Position((0, 10**12 - 2)))
    assert list(pipeline.iterate(state)) == [10**12 - 2, 10**12 - 1]


def test_a_factory_is_replayed_without_the_later_stages():
    seen = []
    pipeline = Pipeline(Tracked(6)).map(lambda x: seen.append(x) or x).batch(2)
    state = state_after(pipeline, 2)
    seen.clear()
    assert read(pipeline.iterate(state)) == [seen] == [[4, 5]]


def test_a_plain_calls_state_resumes_in_a_pipeline():
    assert list(Pipeline(Tracked(3)).iterate(state_after(py_prefetch(Tracked(3)), 1))) == [1, 2]
    loader = DataLoader(range(24), 8, True)
    list(loader)
    stream = prefetch_to_device(loader, sharding=jax.devices()[0])
    next(stream)
    assert read(DataLoader(range(24), 8, True).iterate(stream.state())) == read(stream)


@pytest.mark.parametrize("hold", [lambda p: p, lambda p: p.shuffle(50), lambda p: p.repeat()])
def test_a_source_that_now_ends_early_is_an_error(hold):
    state = state_after(hold(Pipeline(Tracked(9))), 6)
    with pytest.raises(ValueError, match="now ends after 5"):
        next(hold(Pipeline(Tracked(5))).iterate(state))


def test_the_end_moves_the_state_only_once_it_is_reported():
    stream = py_prefetch([1])
    next(stream)
    before = stream.state()
    with pytest.raises(StopIteration):
        stream.peek()
    assert stream.state() == before and before["epoch"] == 0
    assert list(stream) == []
    assert (stream.state()["epoch"], stream.state()["position"]) == (1, [])


def test_state_does_not_wait_for_a_reader_or_a_thread(gate):
    stream = py_prefetch(Tracked(2, make=gate.block), timeout=0.01).start()
    gate.wait_until_reached()
    with stream._reader._lock:
        assert stream.state()["position"] == []
    gate.open()


def test_a_usual_state_is_under_a_kilobyte():
    def corpus(seed):
        loader = DataLoader(range(10**9), None, True, seed=seed)
        return loader.random_map(lambda x, _: {"t": [1] * 9}).repeat()

    pipeline = Pipeline.mix([corpus(0), corpus(1)], [1, 2]).shuffle(1000).pack(64).batch(8).take(99)
    assert len(json.dumps(state_after(pipeline, 50))) < 1000


def loader(n=20, batch_size=2, shuffle=True, **options):
    return DataLoader(ArrayDataset(np.arange(n)), batch_size, shuffle, **options)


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
    with pytest.raises(ValueError, match=f"another recipe.*{reason}"):
        other.prefetch().iterate(state)


def test_the_counts_of_take_and_repeat_may_grow():
    state = state_after(loader().repeat(1).take(5), 5)
    assert read(loader().repeat(2).take(15).iterate(state)) == read(loader().repeat(2))[5:15]


def test_a_damaged_or_newer_state_is_refused():
    state = state_after(loader(), 3)
    damaged = [{**state, key: value} for key in state for value in (None, 0.5, [4], object())]
    damaged += [{k: v for k, v in state.items() if k != key} for key in state]
    for bad in (*damaged, {}, [], json.dumps(state)[:-1], "[]"):
        with pytest.raises(ValueError, match="damaged|not a saved state"):
            loader().iterate(bad)
    with pytest.raises(ValueError, match="newer format version 3.*Upgrade"):
        loader().iterate({**state, "version": 3})
    as_numpy = {**state, "epoch": np.int64(0), "position": np.array([6])}
    assert loader().iterate(as_numpy).state() == state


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


def test_a_sampler_that_draws_other_indices_is_caught_on_resume():
    rng = random.Random(0)
    pipeline = DataLoader(range(50), 5, sampler=lambda: rng.sample(range(50), 50))
    with pytest.raises(ValueError, match="other indices"):
        next(pipeline.iterate(state_after(pipeline, 2)))


def test_a_factory_that_returns_a_used_loader_cannot_be_resumed():
    shared = loader()
    state = state_after(Pipeline(lambda: shared), 2)
    with pytest.raises(ValueError, match="epochs of its own"):
        state_after(Pipeline(lambda: shared), 2)
    with pytest.raises(ValueError, match="epochs of its own"):
        next(Pipeline(lambda: shared).iterate(state))
    assert read(Pipeline(loader).iterate(state)) == read(loader())[2:]
