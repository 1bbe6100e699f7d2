"""Refuses to place one host's rows as though they were everyone's."""

import warnings
from collections.abc import Callable, Sequence

from prefetch._batch.leaves import Leaf
from prefetch._devices.hosts import Share
from prefetch._devices.routes import Route, spans_hosts


class ShareCheck:
    """Checks the layouts of one run against the share that its pipeline holds, if it holds one."""

    def __init__(self, find_share: Callable[[], Share | None]) -> None:
        self._find_share = find_share
        self._warned = False

    def __call__(self, leaves: Sequence[Leaf], routes: Sequence[Route]) -> None:
        share = self._find_share()
        if share is None:
            return
        split_rows = set()
        whole = []
        for leaf, route in zip(leaves, routes):
            is_local = route.sharding.is_fully_addressable
            if is_local or spans_hosts(leaf.array) or leaf.array.ndim <= route.batch_axis:
                continue
            if route.hosts.count >= share.hosts.count:
                split_rows.add(leaf.array.shape[route.batch_axis])
            else:
                whole.append((leaf, route))
        if whole and (share.exact or not split_rows):
            raise ValueError(_message(share, *whole[0]))
        # The user's code may have added an array that really is the same on every host.
        for leaf, route in whole:
            if leaf.array.shape[route.batch_axis] in split_rows and not self._warned:
                self._warned = True
                warnings.warn(_message(share, leaf, route), RuntimeWarning, stacklevel=2)


def _message(share: Share, leaf: Leaf, route: Route) -> str:
    spec = getattr(route.sharding, "spec", route.sharding)
    return (
        f"This pipeline holds one of {share.hosts.count} hosts' shares of the data, but "
        f"{spec} gives the hosts {route.hosts.count} different part(s) of axis "
        f"{route.batch_axis} of {leaf.name}, so rows would be lost or hosts would disagree. "
        "If the rows lie along another axis, group batches with stack() or pass batch_axis=. "
        "Otherwise split this axis across the hosts, or read with hosts=Hosts.of(sharding)."
    )
