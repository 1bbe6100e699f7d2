import functools
import importlib
import pathlib
import sys

import jax
import numpy as np
import pytest

from prefetch import DataLoader
from tests.light import Computed
from tests.processes.support import Holder, flat, loader, module_from, stored

pytestmark = pytest.mark.subprocess


@pytest.fixture
def module(tmp_path, monkeypatch):
    monkeypatch.setattr(
        sys, "dont_write_bytecode", True
    )  # An edit may keep a file's size and time.
    return lambda source: module_from(source, tmp_path, monkeypatch)


def result_of(fn, **options):
    (batch,) = loader(Computed(1, fn), workers=1, collate_fn=list, **options)
    return batch[0]


def test_a_worker_sees_what_the_program_has_set_however_its_code_reaches_it(module):
    config = module("by_attribute = by_string = imported_late = held = 0\nshared = {}")
    user = module(f"""
        import dataclasses, functools, threading
        import {config.__name__} as config
        from {config.__name__} import shared

        rebound = behind_lock = in_factory = in_decorated = in_property = in_base = at_setstate = 0

        def decorate(fn):
            @functools.wraps(fn)
            def wrapper():
                return fn()
            return wrapper

        def plainly(fn):
            return lambda: fn()

        @plainly
        @functools.cache
        @decorate
        def decorated():
            return in_decorated

        in_registered = in_metaclass = 0

        @functools.singledispatch
        def dispatched(x):
            return 0

        @dispatched.register
        def _(x: int):
            return in_registered

        class Meta(type):
            def size(cls):
                return in_metaclass

        def with_default(x=0):
            return x

        def patched():
            return 0

        def bound(x=0):
            return x

        class Store:
            lock = None
            def get(self):
                return behind_lock

        store = Store()
        store.lock = threading.Lock()

        @dataclasses.dataclass
        class Made:
            x: int = dataclasses.field(default_factory=lambda: in_factory)

        class Base(metaclass=Meta):
            level = 0
            def inherited(self):
                return in_base

        class Data(Base):
            @property
            def seen(self):
                return in_property

            def method(self):
                return 0

            def __setstate__(self, state):
                vars(self).update(state, early=at_setstate)

            def __call__(self, _):
                from {config.__name__} import imported_late
                return [
                    config.by_attribute, getattr(config, "by_string"), imported_late,
                    getattr(self.module, self.key), shared["scale"], rebound, store.get(), Made().x,
                    decorated(), self.seen, self.inherited(), self.level, self.early, self.method(),
                    with_default(), patched(), bound(), self.alias is shared,
                    dispatched(0), Data.size(),
                ]
    """)
    dataset = user.Data()
    dataset.module, dataset.key, dataset.alias = config, "held", config.shared
    for each in (config, user):
        vars(each).update({name: 1 for name, x in vars(each).items() if type(x) is int})
    config.shared["scale"] = user.Base.level = 1
    user.with_default.__defaults__ = (1,)
    user.patched, user.Data.method = lambda: 1, lambda _: 1
    user.bound = functools.partial(user.bound, 1)
    assert result_of(dataset) == [1] * 20


def test_what_a_module_makes_on_import_keeps_working(module):
    user = module("""
        import abc, collections, dataclasses, enum, logging, os, threading, typing
        from dataclasses import MISSING
        from os import environ

        lock, log, NOTHING, handle = threading.Lock(), logging.getLogger("mine"), object(), None
        Pair = collections.namedtuple("Pair", "a b")
        read_handle = lambda: handle

        class Colour(enum.Enum):
            RED = 1

        class Row(typing.NamedTuple):
            x: int = 3

        @dataclasses.dataclass(frozen=True, slots=True)
        class Box(abc.ABC):
            items: list = dataclasses.field(default_factory=list)

            def __private(self):
                return 4

            def size(self):
                return self.__private()

        def is_unset(x=NOTHING):
            return x is NOTHING

        def connect(_):
            global handle
            handle = 7

        def read(_):
            with lock:
                return [
                    is_unset(), dataclasses.fields(Box)[0].default is MISSING,
                    environ is os.environ,
                    log is logging.getLogger("mine"), Colour(1) is Colour.RED, Pair(1, 2).b == 2,
                    Row().x == 3, Box().items == [], Box().size() == 4, read_handle() == 7,
                ]
    """)
    assert result_of(user.read, worker_init_fn=user.connect) == [True] * 10


def test_of_a_config_that_holds_a_lock_only_the_lock_stays_as_it_was_imported(module):
    user = module("""
        import argparse, threading
        args = argparse.Namespace(scale=1, inner={"lock": threading.Lock(), "size": 1})
        def read(_): return args.scale, args.inner["size"], args.inner["lock"].locked()
    """)
    user.args.scale = user.args.inner["size"] = 10
    user.args.inner["back"] = user.args
    with user.args.inner["lock"]:
        assert result_of(user.read) == (10, 10, False)


def test_a_cached_function_with_no_parameters_keeps_the_result_that_it_gave(module):
    user = module("""
        import functools, os, threading
        settings = functools.lru_cache(lambda: {})

        @functools.lru_cache
        def config(): return {"scale": 1}

        @functools.cache
        def lock(): return threading.Lock()

        @functools.cache
        def unused(): return os.getpid()

        def read(_):
            return config()["scale"], settings(), lock().locked(), unused() == os.getpid()
    """)
    user.config()["scale"] = user.settings()["size"] = 10
    with user.lock():
        assert result_of(user.read) == (10, {"size": 10}, False, True)
    script = {"__name__": "__main__"}
    exec("import functools, os\n@functools.cache\ndef pid(): return os.getpid()", script)
    pid = script["pid"]
    assert pid() == result_of(lambda _: pid())


def test_a_long_chain_of_calls_and_a_global_that_holds_the_dataset(module):
    chain = "".join(f"def f{i}(x): return f{i + 1}(x) if x else {i}\n" for i in range(600))
    data = "class Data:\n    def __call__(self, _): return f0(0), self is current"
    user = module(chain + data)
    user.current = user.Data()
    user.current.state = 1
    assert result_of(user.current) == (0, True)


def test_each_epoch_gets_the_values_and_the_code_of_its_start(module):
    user = module("scale = 1\ndef read(i): return scale * i")
    dataset = Computed(3, user.read)
    batches = loader(dataset, 3)
    for user.scale in (1, 10):
        assert flat(batches) == [0, user.scale, 2 * user.scale]
    pathlib.Path(user.__file__).write_text("def new(i): return -i\ndef read(i): return new(i)")
    assert flat(batches) == flat(loader(dataset, 3)) == [0, 10, 20]
    dataset.fn = importlib.reload(user).read
    assert flat(batches) == [0, -1, -2]


@pytest.mark.parametrize(
    "edited",
    [
        "class Data:\n    def other(self): pass",
        "class Data:\n    def __call__(self, i): return i\n    def __len__(self): return 0",
        "class Data(dict):\n    def __call__(self, i): return i",
        "class Data:\n    @staticmethod\n    def __call__(i): return i",
    ],
)
def test_an_edit_that_cannot_be_undone_in_the_worker_names_the_module(edited, module):
    user = module("class Data:\n    def __call__(self, i): return i")
    pathlib.Path(user.__file__).write_text(edited)
    with pytest.raises(ImportError, match=user.__name__):
        result_of(user.Data())


def test_by_default_what_a_worker_cannot_unpickle_is_read_on_a_thread(module):
    user = module("def read(i): return i")
    pathlib.Path(user.__file__).unlink()
    with pytest.warns(RuntimeWarning, match=f"{user.__name__}.*processes=False"):
        assert flat(DataLoader(Computed(4, user.read), 2, num_workers=2)) == [0, 1, 2, 3]


def test_a_global_on_a_device_is_not_left_as_it_was_imported(module):
    user = module("params = None\ndef read(i): return params")
    user.params = jax.numpy.ones(2)
    with pytest.raises(TypeError, match="device array"):
        stored(user.read, strict=True)
    assert np.array_equal(result_of(user.read), [1, 1])


def test_a_wrapper_that_forwards_its_attributes_can_be_sent():
    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    wrapper = Wrapper(Holder(size=3))
    assert result_of(lambda _: wrapper.size) == 3
