import collections
import dataclasses

import numpy as np
import pytest

from prefetch import Collate, DataLoader, Pipeline, pad_and_mask, shard
from tests.batch.support import Audio


def test_static_fields_must_agree():
    def collate(*rates):
        return Collate()([{"audio": Audio(np.ones(2), rate)} for rate in rates])["audio"]

    assert collate(8000, 8000).rate == 8000
    with pytest.raises(ValueError, match=r"'audio'.*8000.* in example 0.*44100.* in example 2"):
        collate(8000, 8000, 44100)


class Tagged(dict):
    pass


class TaggedByConstructor(dict):
    def __init__(self, tag, **entries):
        super().__init__(entries)
        self.tag = tag


def tagged(kind, x):
    batch = kind("train", x=x) if kind is TaggedByConstructor else kind(x=x)
    batch.tag = "train"
    return batch


@pytest.mark.parametrize("kind", [Tagged, TaggedByConstructor, collections.UserDict])
def test_a_mapping_from_a_collator_keeps_its_attributes(kind):
    loader = DataLoader([1, 2, 3], 4, collate_fn=lambda x: tagged(kind, np.array(x)), pad_last=True)
    given = tagged(kind, np.arange(3))
    for batch in (*loader, shard(pad_and_mask(given, 4), 2)):
        assert (type(batch), batch.tag) == (kind, "train")
        assert batch["mask"].ravel().tolist() == [1, 1, 1, 0]
    assert list(given) == ["x"] and len(given["x"]) == 3


def test_an_attribute_that_mirrors_an_entry_follows_it():
    class Dotted(dict):
        def __init__(self, entries):
            super().__init__(entries)
            self.__dict__ = self

    assert pad_and_mask(Dotted({"x": np.ones(1)}), 2).x.tolist() == [1, 0]


@dataclasses.dataclass
class Sentence:
    tokens: np.ndarray

    def __post_init__(self):
        self.total = self.tokens.sum()
        self.vocabulary = np.arange(3)


def test_an_attribute_that_is_no_field_and_differs_is_an_error():
    same = [Sentence(np.array(tokens)) for tokens in ([1, 2], [2, 1])]
    assert Collate()(same).total == 3
    others = Pipeline([*same, Sentence(np.array([5, 5]))])
    for joined in (others.batch(3), others.stack(3)):
        with pytest.raises(ValueError, match=r"attribute 'total'.*init=False"):
            list(joined)
