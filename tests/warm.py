"""One set of worker processes for the hundreds of pipelines that the contract tests build."""

from unittest import mock

from prefetch._processes.parent import process_pool

_POOL = process_pool.ProcessPool()


def on_processes(make, *args, **options):
    with mock.patch.object(process_pool, "ProcessPool", lambda *_: _POOL):
        return make(*args, **options, processes=True)
