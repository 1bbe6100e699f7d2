import pytest

from prefetch import Hosts
from prefetch._devices.hosts import part


def test_hosts_checks_its_numbers():
    assert Hosts.current() == Hosts(0, 1)
    for index, count in ((2, 2), (-1, 2), (0, 0)):
        with pytest.raises(ValueError, match="must be"):
            Hosts(index, count)


def test_the_part_of_a_host_follows_the_rows_that_it_holds():
    replicas = {0: {(4, 6), (6, 8)}, 1: {(0, 2), (2, 4)}, 2: {(4, 6), (6, 8)}, 3: {(0, 2), (2, 4)}}
    assert [part(replicas, 8, host) for host in replicas] == [(1, 2), (0, 2)] * 2
    for held in (
        {0: {(0, 1), (2, 3)}, 1: {(1, 2), (3, 4)}},
        {0: {(0, 1)}, 1: {(1, 2), (2, 3), (3, 4)}},
        {0: {(0, 2)}, 1: {(0, 2), (2, 4)}},
    ):
        with pytest.raises(ValueError, match="unbroken, equal run"):
            part(held, 4, 0)
