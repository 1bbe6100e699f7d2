import jraph
import numpy as np
import pytest

from prefetch import DataLoader, Pipeline, shard
from tests.support import plain


def ring(size):
    nodes, counts = np.arange(size), np.array([size])
    return jraph.GraphsTuple(
        np.ones((size, 3)), None, nodes, np.roll(nodes, 1), None, counts, counts
    )


def padded(sizes):
    return jraph.pad_with_graphs(jraph.batch_np(list(map(ring, sizes))), 32, 32, 4)


@pytest.mark.parametrize("graphs", [jraph.batch_np([ring(4)] * 2), padded([9, 9, 9]), padded([2])])
def test_joined_graphs_are_not_cut_apart(graphs):
    for call in (lambda: shard(graphs, 2), lambda: list(Pipeline([{"g": graphs}]).shard(2))):
        with pytest.raises(ValueError, match=r"senders.*pad_with_graphs.*batch\(2\)"):
            call()
    assert shard(graphs, 1).nodes.shape[0] == 1


def test_graphs_that_were_made_for_each_device_pass():
    parts = [padded([3, 4]), padded([5])]
    (stacked,) = DataLoader(parts, 2)
    assert stacked.nodes.shape == (2, 32, 3) and shard(stacked, 2).nodes.shape == (2, 1, 32, 3)
    end_to_end = jraph.GraphsTuple(
        *(None if x[0] is None else np.concatenate(x) for x in zip(*parts))
    )
    assert plain(shard(end_to_end, 2)) == plain(stacked)
