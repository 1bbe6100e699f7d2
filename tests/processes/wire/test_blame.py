import functools
import threading

import pytest

from prefetch import Pipeline
from prefetch._processes.wire import blame
from tests.light import Computed
from tests.processes.support import Holder, flat, loader


@pytest.mark.subprocess
def test_what_cannot_be_sent_is_named_in_every_direction():
    dataset = Computed(2, abs)
    dataset.files = {"train": threading.Lock()}
    batches = loader(dataset, workers=1)
    with pytest.raises(TypeError, match=r"^dataset.files\['train'\], a lock.*worker_init_fn"):
        list(batches)
    del dataset.files
    assert flat(batches) == [0, 1]
    items = Pipeline([1, {"k": threading.Lock()}, 2, 3])
    pipeline = items.map(lambda x: [(_ for _ in ())] if x == 2 else x, processes=True, max_errors=1)
    stream = iter(pipeline)
    assert next(stream) == 1
    with pytest.raises(TypeError, match=r"result\[0\], a generator"):
        next(stream)


@pytest.mark.subprocess
def test_an_object_that_holds_its_own_stream_is_told_so():
    class Trainer:
        def collate(self, examples):
            return examples

    trainer = Trainer()
    trainer.batches = iter(loader([1], workers=1, collate_fn=trainer.collate))
    with pytest.raises(TypeError, match=r"^collate_fn.__self__.batches, a Stream"):
        next(trainer.batches)


def closure():
    database = threading.Lock()
    return lambda: database


def local_class():
    class Local:
        guard = threading.Lock()

    return Local()


@pytest.mark.parametrize(
    ("value", "culprit"),
    [
        (Holder(a=1, b=Holder(files={"k": [0, threading.Lock()]})), "x.b.files['k'][1], a lock"),
        (Holder(fn=closure()), "`database` (used by closure.<locals>.<lambda>), a lock"),
        (functools.partial(print, file=(i for i in ())), "x.keywords['file'], a generator"),
        (local_class(), "Local.guard, a lock"),
        (Holder(local=threading.local()).__init__, "x.__self__.local, a _local"),
    ],
)
def test_what_cannot_be_sent_is_named(value, culprit):
    assert str(blame.unsendable(value, "x", TypeError())).startswith(culprit)
