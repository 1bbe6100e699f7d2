"""Helpers that several test files share."""

import jax

from tests import support
from tests.support import DEVICES

P = jax.P
GRID = support.mesh((-1, 2 - DEVICES % 2), ("data", "model"))


def on(*spec):
    return jax.NamedSharding(GRID, P(*spec))
