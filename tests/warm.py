"""One set of worker processes for the hundreds of pipelines that the contract tests build."""

from unittest import mock

from prefetch._processes import process_pool

_HOME = process_pool.Home()


def on_processes(make, *args, **options):
    with mock.patch.object(process_pool, "Home", lambda persistent: _HOME):
        return make(*args, **options, processes=True)
