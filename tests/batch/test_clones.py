import types

import numpy as np
import pytest

from tests.batch.support import CALLS, counted, mask_of, pad_last
from tests.support import plain


@pytest.mark.parametrize("in_dict", [False, True])
def test_a_collator_that_changes_the_users_objects_changes_each_row_once(in_dict):
    class Sentence:
        def __init__(self, word):
            self.ids = [word] * 100

    def end_each(examples):
        sentences = [example["text"] if in_dict else example for example in examples]
        for sentence in sentences:
            sentence.ids.append(9)
        return {"ids": np.array([sentence.ids for sentence in sentences])}

    examples = [{"text": Sentence(i)} if in_dict else Sentence(i) for i in (4, 5, 6)]
    assert plain(pad_last(end_each, examples, 4)["ids"]) == [[i] * 100 + [9] for i in (4, 5, 6, 6)]


@pytest.mark.parametrize("count", [1, 3])
def test_a_collator_that_changes_none_of_the_users_objects_gets_those_very_objects(count):
    class Task:
        def __init__(self):
            self.weights = np.ones(3)

    tasks = [Task(), Task()]
    numbers = {task: number for number, task in enumerate(tasks)}

    def compare(examples):
        return {"n": np.array([example["task"] == tasks[1] for example in examples], int)}

    def look_up(examples):
        return {"n": np.array([numbers[example["task"]] for example in examples])}

    examples = [{"task": tasks[i]} for i in (1, 0, 1)[:count]]
    for collate in (compare, look_up):
        assert plain(pad_last(collate, examples, 4)["n"])[:count] == [1, 0, 1][:count]


def test_a_collator_that_looks_one_object_up_and_changes_another_changes_it_once():
    class Task:
        def __init__(self):
            self.name = "halve"

    task = Task()
    divisors = {task: 2}

    def halve(examples):
        for example in examples:
            example["clip"].x /= divisors[example["task"]]
        return {"x": np.array([example["clip"].x for example in examples])}

    examples = [{"task": task, "clip": types.SimpleNamespace(x=x)} for x in (8, 16)]
    assert plain(pad_last(halve, examples, 3)["x"]) == [4, 8, 8]


def test_an_object_that_loads_itself_once_is_not_taken_for_a_changed_one():
    class Lazy:
        def __init__(self, value):
            self.value = value
            self.loaded = None

    def load(examples):
        for example in examples:
            example.loaded = np.full(2, example.value)
        return np.stack([example.loaded for example in examples])

    pad_last(counted(load), [Lazy(1), Lazy(2)], 4)
    assert len(CALLS) == 1


class Handle:
    shape = (2,)

    def __array__(self, *args, **kwargs):
        raise AssertionError("It was read whole.")

    def __deepcopy__(self, memo):
        raise AssertionError("It was copied.")

    def __init__(self, value):
        self.value = value


def test_a_handle_to_stored_data_is_not_copied():
    def collate(examples):
        return {"x": np.array(sorted(-handle.value for handle in examples))}

    batch = pad_last(collate, [Handle(1), Handle(2)], 4)
    assert batch["x"][mask_of(batch)].tolist() == [-2, -1]
