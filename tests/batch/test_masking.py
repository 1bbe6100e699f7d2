import functools
import itertools
import operator
import random
import threading

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import prefetch
from prefetch import Collate, Concat, DataLoader, Pipeline
from tests.batch.support import (
    CALLS,
    counted,
    examples_of,
    ids_of,
    mask_of,
    pad_last,
    padded,
    popping,
    scaled,
)
from tests.support import plain


def by_length(examples):
    examples.sort(key=lambda example: -len(example["t"]))
    return examples


def rows(examples):
    return Collate({"t": "pad"})(examples)


def time_major(examples):
    return {"t": rows(examples)["t"].T}


def with_pairs(examples):
    ids = ids_of(examples)
    return {"id": ids, "same": ids[:, None] == ids, "scale": np.ones(3)}


class Custom:
    def __init__(self, examples):
        self.id = ids_of(examples)


# Each collator, and how to read the id of every row from its batch.
COLLATORS = {
    "rows": (rows, lambda b: b["id"]),
    "names": (rows, lambda b: [int(name[1:]) for name in b["name"]]),
    "time-major": (time_major, lambda b: b["t"][0]),
    "pairs and a constant": (with_pairs, lambda b: b["id"]),
    "changes its examples": (popping, lambda b: b["id"]),
    "no arrays": (list, lambda b: [example["id"] for example in b[0]]),
    "a list of arrays": (
        lambda examples: {"each": [np.full((3, 2), e["id"]) for e in examples]},
        lambda b: [array[0, 0] for array in b["each"]],
    ),
    "a tuple of text": (
        lambda examples: (ids_of(examples), tuple(e["name"] for e in examples)),
        lambda b: [int(name[1:]) for name in b[0][1]],
    ),
    "an object": (Custom, lambda b: b[0].id),
}
ORDERS = {"kept": list, "sorted": by_length, "reversed": lambda examples: examples[::-1]}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(("collate", "read_ids"), COLLATORS.values(), ids=COLLATORS)
@hypothesis.settings(max_examples=30)
@hypothesis.given(st.lists(st.integers(0, 4), min_size=1, max_size=5))
def test_the_real_rows_are_the_real_examples(order, collate, read_ids, lengths):
    real = np.array(lengths) > 0
    examples = examples_of([length for length in lengths if length] or [2])
    expected = ids_of(order(list(examples))).tolist() if real.any() else []
    batch = padded(lambda given: collate(order(given)), examples, real)
    ids = np.array(read_ids(batch))
    found = ids[mask_of(batch)].tolist()
    assert len(ids) == len(real) and sorted(found) == sorted(expected)
    # With a filler in front of a real example, any of the equal rows may be the one that is kept.
    if order is list or real[: real.sum()].all():
        assert found == expected


@pytest.mark.parametrize("make", [DataLoader, lambda x, n, **k: Pipeline(x).batch(n, **k)])
def test_a_collator_that_sorts_by_length(make):
    def collate(examples):
        return rows(by_length(examples))

    (batch,) = make(examples_of([1, 2, 3]), 6, pad_last=True, collate_fn=counted(collate))
    real = prefetch.unpad(batch, batch["mask"])
    assert real["id"].tolist() == [3, 2, 1] and real["name"] == ["n3", "n2", "n1"]
    assert batch["id"].tolist() == [3, 2, 1, 1, 1, 1] and batch["mask"][:3].all()
    assert len(CALLS) == 1


def test_sorted_rows_stay_where_they_are_beside_a_field_that_cannot_move():
    def concat(examples):
        return Collate({"t": "concat"})(by_length(examples))

    def noisy_too(examples):
        ids = ids_of(by_length(examples))
        return {"id": ids, "t": ids + np.random.default_rng(0).random(len(ids))}

    for collate in (concat, noisy_too):
        examples = examples_of([1, 2, 3])
        expected = {**collate([*examples, examples[-1]]), "mask": [1, 0, 1, 1]}
        assert plain(pad_last(collate, examples, 4)) == plain(expected)


def test_a_row_wise_collator_is_called_once_and_gives_what_the_librarys_does():
    real = np.array([True, False, True, True, False])
    examples = examples_of([1, 5, 2])
    ours = padded(Collate({"t": "pad"}), examples, real)
    assert plain(padded(counted(rows), examples, real)) == plain(ours) and len(CALLS) == 1


def joined(examples):
    return {"t": np.concatenate([e["t"] for e in examples]), "id": ids_of(examples)}


@pytest.mark.parametrize(
    "collate",
    [
        joined,
        lambda examples: Collate({"t": Concat([6, 16])})(examples),
        lambda examples: Collate({"t": Concat(groups=2)})(examples),
        lambda examples: {"id": ids_of(examples).reshape(2, 2)},
        lambda examples: {"id": np.resize(ids_of(examples), 4)},
        lambda examples: {
            "id": ids_of(examples),
            "labels": np.arange(len(examples)),
            "k": np.ones(7),
        },
    ],
)
def test_a_collator_that_keeps_the_order_gets_the_filled_list(collate):
    examples = examples_of([2, 1, 3])
    batch = pad_last(collate, examples, 4)
    assert plain(batch) == plain({**collate([*examples, examples[-1]]), "mask": [1, 1, 1, 0]})


def test_a_statistic_of_the_batch_is_not_taken_for_another_order():
    def centred(examples):
        return {**joined(examples), "advantage": ids_of(examples) - ids_of(examples).mean()}

    assert plain(pad_last(centred, examples_of([1, 2]), 4)["mask"]) == [1, 1, 0, 0]


def test_a_collator_that_sorts_may_also_join_or_need_a_whole_batch():
    batch = pad_last(lambda examples: joined(by_length(examples)), examples_of([1, 2, 3]), 4)
    assert batch["id"][mask_of(batch)].tolist() == [3, 2, 1] and len(batch["t"]) == 9
    ids, mask = pad_last(lambda x: ids_of(by_length(x)).reshape(4), examples_of([1, 2, 3]), 4)
    assert ids[mask > 0].tolist() == [3, 2, 1]


def test_where_nothing_shows_the_fillers_the_order_is_kept_with_one_warning():
    rng = np.random.default_rng(0)
    loader = DataLoader(range(7), 4, pad_last=True, collate_fn=lambda x: x + rng.random(len(x)))
    with pytest.warns(RuntimeWarning, match=r"in order.*batch\(n\).pad_and_mask\(n\)") as caught:
        masks = [plain(mask) for _ in range(2) for _, mask in loader]
    assert masks == [[1, 1, 1, 1], [1, 1, 1, 0]] * 2 and len(caught) == 1


def test_an_error_of_the_collator_is_raised_after_one_call():
    with pytest.raises(ZeroDivisionError):
        pad_last(counted(lambda examples: 1 / 0), examples_of([1, 2, 3]), 4)
    assert len(CALLS) == 1


def fields_of(ids, steps, constant):
    """Each field, and its axis of examples."""
    grid = np.tile(ids, (steps, 1))
    return {
        "id": (ids, 0),
        "row-major": (grid.T, 0),
        "time-major": (grid, 1),
        "constant": (np.arange(constant) / 7, None),
    }


@pytest.mark.parametrize("seed", range(200))
def test_sizes_that_coincide_do_not_mislead(seed):
    rng = random.Random(seed)
    size, steps, constant = (rng.randint(2, 5) for _ in range(3))
    names = rng.sample(["id", "row-major", "time-major"], rng.randint(1, 3))
    # Not when every field starts with `size` by chance: a whole batch like that is taken on trust.
    if rng.random() < 0.6 and (names, steps, constant) != (["time-major"], size, size):
        names.append("constant")
    order = rng.choice([list, sorted, reversed])
    ids = rng.sample(range(1, 30), rng.randint(1, 3 * size))
    dropped = rng.sample(ids, rng.choice([0, len(ids) // 2]))

    def kept(examples):
        return [each for each in order(examples) if each not in dropped]

    def collate(examples):
        fields = fields_of(np.array(kept(examples), int), steps, constant)
        return {name: fields[name][0] for name in names}

    groups = [ids[start : start + size] for start in range(0, len(ids), size)]
    rng.shuffle(groups)
    for group in groups:
        batch = pad_last(collate, group, size)
        assert mask_of(batch).sum() == len(kept(group))
        for name in names:
            expected, axis = fields_of(np.array(kept(group), int), steps, constant)[name]
            found = batch[name]
            if axis is not None:
                assert found.shape[axis] == size
                found = found.compress(mask_of(batch), axis)
            np.testing.assert_array_equal(found, expected)


RNG = np.random.default_rng(0)


def noisy(examples, draw):
    return {"t": np.stack(examples, 1) + draw(len(examples))}


class Noisy:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.lock = threading.Lock()
        self.calls = 0

    def __call__(self, examples):
        with self.lock:
            self.calls += 1
            return noisy(examples, lambda n: self.rng.random(n) + self.calls)


def from_closure():
    rng = random.Random(0)
    return lambda examples: noisy(examples, lambda n: [rng.random() for _ in range(n)])


def from_globals():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state
    np.random.seed(0)
    random.seed(0)
    return lambda x: noisy(x, lambda n: RNG.random(n) + np.random.rand(n) + random.random())


def from_partial():
    return functools.partial(lambda x, rng: noisy(x, rng.rand), rng=np.random.RandomState(0))


@pytest.mark.parametrize(
    "make", [Noisy, lambda: Noisy().__call__, from_closure, from_globals, from_partial]
)
def test_a_seeded_collator_draws_as_if_it_were_called_once_on_each_filled_list(make):
    data = list(np.arange(21.0).reshape(7, 3))
    collate = make()
    expected = [collate(group)["t"] for group in [data[:4], [*data[4:], data[6]]] * 2]
    loader = DataLoader(data, 4, collate_fn=make(), pad_last=True)
    with pytest.warns(RuntimeWarning, match="cannot tell"):
        batches = [batch["t"] for _ in range(2) for batch in loader]
    np.testing.assert_array_equal(batches, expected)


SOUND = {
    "rows": rows,
    "time-major": time_major,
    "pairs": with_pairs,
    "joined": joined,
    "only joined": lambda x: {"t": joined(x)["t"]},
    "joined in one row": lambda x: {"t": joined(x)["t"][None]},
    "a list": lambda x: {"all": list(x)},
    "reshaped": lambda x: {"id": ids_of(x).reshape(2, 4)},
    "in two parts": lambda x: {"a": ids_of(x)[:6], "b": ids_of(x)[6:]},
    "scaled, in two parts": lambda x: {"a": scaled(x)[:6], "b": scaled(x)[6:]},
    "two views": lambda x: {"x": np.concatenate([scaled(x), -scaled(x)])},
    "two views, side by side": lambda x: {"x": np.repeat(scaled(x), 2, axis=0)},
    "constants": lambda x: {"x": scaled(x), "one": np.ones(1), "none": np.zeros((0, 4))},
}


@pytest.mark.parametrize(
    "make",
    [
        DataLoader,
        functools.partial(DataLoader, num_workers=2),
        lambda x, n, **options: Pipeline(x).batch(n, **options),
        lambda x, n, **options: Pipeline(x).bucket(len, [9], n, **options),
    ],
)
@pytest.mark.parametrize("collate", SOUND.values(), ids=SOUND)
def test_a_sound_collator_gets_the_calls_of_a_plain_loop(collate, make):
    examples = examples_of([1, 3, 2] * 7)
    groups = [examples[:8], examples[8:16], examples[16:] + examples[-1:] * 3]
    batches = list(make(examples, 8, pad_last=True, collate_fn=counted(collate)))
    assert [batch.pop("mask").sum() for batch in batches] == [8, 8, 5]
    assert plain(batches) == plain([collate(group) for group in groups])
    calls = sorted(CALLS, key=lambda call: call[0]["id"])
    assert calls == groups
    assert all(map(operator.is_, itertools.chain(*calls), examples))


def test_a_collator_may_take_from_a_generator():
    steps = (step for step in range(3))

    def collate(examples):
        return {"id": np.array(examples), "step": np.full(len(examples), next(steps))}

    loader = DataLoader(range(10), 4, pad_last=True, collate_fn=collate)
    assert [batch["step"][0] for batch in loader] == [0, 1, 2]


def test_a_bad_record_costs_no_further_call():
    def check(example, rng):
        assert example["id"] != 2
        return example

    options = {"pad_last": True, "max_errors": 1, "transform": check}
    loader = DataLoader(examples_of([2] * 8), 4, collate_fn=counted(time_major), **options)
    assert [plain(batch["mask"]) for batch in loader] == [[1, 0, 1, 1], [1, 1, 1, 1]]
    assert len(CALLS) == 2


def test_draws_that_the_loop_makes_during_a_collation_are_not_made_again():
    has_begun = threading.Event()
    has_drawn = threading.Event()

    def collate(examples):
        has_begun.set()
        assert has_drawn.wait(10)
        return np.array(examples)

    np.random.seed(0)
    with iter(Pipeline(range(3)).batch(4, pad_last=True, collate_fn=collate).prefetch()) as stream:
        reader = threading.Thread(target=list, args=(stream,))
        reader.start()
        assert has_begun.wait(10)
        draws = [np.random.rand()]
        has_drawn.set()
        reader.join(10)
    assert [*draws, np.random.rand()] == np.random.RandomState(0).rand(2).tolist()
