import itertools
import json
import zlib

import pytest

from prefetch import Pipeline
from tests import saved_recipes
from tests.runtime.support import SAVED
from tests.stages.support import Shuffled, order, orders
from tests.support import Tracked, read, via_json


def test_a_source_of_format_1_goes_on_as_it_would_have():
    state = {"version": 1, "recipe": ["source", "repeat"], "epoch": 1, "position": [2, 1]}
    stream = Pipeline(Shuffled()).repeat(3).iterate({**state, "checksum": "698eaac5"})
    assert read(stream, 5) == orders(0, 0)[2:7]
    assert list(Pipeline(Shuffled()).repeat(3).iterate(via_json(stream.state()))) == order(0)[1:]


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
