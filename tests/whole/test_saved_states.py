import json

import pytest

from prefetch import Hosts
from prefetch._state import default_seeds
from tests import saved_recipes, support
from tests.runtime.support import SAVED, SAVED_2
from tests.support import read, via_json

pytestmark = pytest.mark.default_seeds

SAVED_3 = json.loads((support.ROOT / "tests" / "states_v3.json").read_text())
RECIPES_3 = saved_recipes.RECIPES | saved_recipes.RECIPES_SINCE_2 | saved_recipes.RECIPES_SINCE_3
for name in ("worker_init_fn", "skip over a bad batch", "an error that ends an iterable"):
    del RECIPES_3[name]  # Only a state of format 2 may go on under these old rules.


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


@pytest.mark.parametrize("name", RECIPES_3)
def test_states_of_format_3_resume_as_they_did(name):
    for saved in SAVED_3[name]:
        default_seeds._of_program.clear()  # As in a new process.
        assert via_json(read(RECIPES_3[name]().iterate(saved["state"]))) == saved["rest"]


def test_a_gathered_state_of_format_3_resumes_on_other_hosts_as_it_did():
    (saved,) = SAVED_3["gathered from 2 hosts"]
    hosts = [saved_recipes.sharded(Hosts(index, 3)) for index in range(3)]
    assert [read(each.iterate(saved["state"])) for each in hosts] == saved["rest"]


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
