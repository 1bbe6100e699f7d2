"""One set of worker processes for the hundreds of pipelines that the contract tests build."""

from unittest import mock

from prefetch._runtime.workers.processes import workers

_HOME = workers.Home()


def on_processes(make, *args, **options):
    with mock.patch.object(workers, "Home", lambda persistent: _HOME):
        return make(*args, **options, processes=True)
