import numpy as np
import pytest

from prefetch import Collate
from tests.batch.support import Audio


def test_static_fields_must_agree():
    def collate(*rates):
        return Collate()([{"audio": Audio(np.ones(2), rate)} for rate in rates])["audio"]

    assert collate(8000, 8000).rate == 8000
    with pytest.raises(ValueError, match=r"'audio'.*8000.* in example 0.*44100.* in example 2"):
        collate(8000, 8000, 44100)
