import json

import pytest

from tests import saved_recipes, support
from tests.runtime.support import SAVED, SAVED_2
from tests.support import read, via_json


@pytest.mark.parametrize("name", saved_recipes.RECIPES)
def test_states_of_format_1_resume_as_they_did(name):
    for saved in SAVED[name]:
        pipeline = saved_recipes.RECIPES[name]()
        assert via_json(read(pipeline.iterate(saved["state"]))) == saved["rest"]


@pytest.mark.filterwarnings("ignore:This iterable dataset is read once")
@pytest.mark.parametrize("name", saved_recipes.RECIPES | saved_recipes.RECIPES_SINCE_2)
def test_states_of_format_2_resume_as_they_did(name):
    build = (saved_recipes.RECIPES | saved_recipes.RECIPES_SINCE_2)[name]
    for saved in SAVED_2[name]:
        assert via_json(read(build().iterate(saved["state"]))) == saved["rest"]


@pytest.mark.subprocess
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
