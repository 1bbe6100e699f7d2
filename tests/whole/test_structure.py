"""The rules of the inside: what a forgetful stage gets, and what modules may know of each other."""

import ast
import re

import pytest

from prefetch import Pipeline
from prefetch._runtime.epochs import stage_of
from prefetch._runtime.stage import MAX_STAGES
from tests import support
from tests.support import Tracked


def with_stage(pipeline, run, **traits):
    return pipeline._with(stage_of(pipeline).then("new", run, **traits))


def test_a_stage_that_states_no_trait_gets_the_safe_answers():
    def twice(scope, cursor):
        return (pair for pair in scope.open(cursor) for _ in range(2))

    pipeline = with_stage(Pipeline(range(4)).batch(2), twice)
    output = stage_of(pipeline).output
    assert len(list(pipeline)) == 4 and not output.fresh and not output.indexed
    with pytest.raises(TypeError, match="no len"):
        len(pipeline)
    with pytest.raises(ValueError, match="has not said how it resumes"):
        iter(pipeline).state()


def test_an_input_that_is_opened_twice_is_closed_twice():
    def second(scope, cursor):
        scope.open(cursor)
        return scope.open(cursor)

    source = Tracked(10**9)
    with iter(with_stage(Pipeline(source).prefetch(), second)).start():
        support.wait_until(lambda: source.opened == 2)
    assert not support.our_threads() and source.finished == 2


LINKS = {
    "map": (1, lambda p: p.map(abs)),
    "skipping map": (1, lambda p: p.map(abs, max_errors=1)),
    "filter": (1, lambda p: p.filter(bool)),
    "prefetch": (1, lambda p: p.prefetch(1)),
    "workers": (1, lambda p: p.map(abs, workers=1)),
    "shuffle": (2, lambda p: p.shuffle(1)),
    "batch": (2, lambda p: p.batch(1, collate_fn=sum)),
    "flat_map": (2, lambda p: p.flat_map(lambda x: [x])),
    "apply": (2, lambda p: p.apply(lambda items, _: (item for item in items))),
    "mix": (2, lambda p: Pipeline.mix([p])),
}


@pytest.mark.parametrize(("cost", "extend"), LINKS.values(), ids=LINKS)
def test_the_longest_chain_runs_and_a_longer_one_is_refused_at_the_call(cost, extend):
    pipeline = Pipeline([1, 2])
    for _ in range((MAX_STAGES - 2) // cost):
        pipeline = extend(pipeline)
    with pytest.raises(ValueError, match=f"limit is {MAX_STAGES} stages"):
        extend(pipeline)
    with iter(pipeline) as stream:
        assert next(stream) == 1 and str(stream.report())
        assert list(pipeline.iterate(stream.state())) == [2]


MODULES = sorted((support.ROOT / "prefetch").rglob("*.py"))
# Where a private name of Python's or of torch's is used, each for a reason that it gives.
BORROWERS = {"_interpreter.py", "tensor_storage.py", "internals.py"}
OF_NAMED_TUPLES = {"_replace", "_make", "_fields", "_asdict"}


def private_reads(code):
    """Private attributes that `code` reads from another object, and does not itself define."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
            defined.add(node.target.id)
        elif isinstance(node, ast.Attribute):
            (defined if getattr(node.value, "id", "") == "self" else used).add(node.attr)
    private = {name for name in used if name[0] == "_" and not name.endswith("__")}
    return private - defined - OF_NAMED_TUPLES - {"_exit"}


def test_no_module_reads_anothers_private_fields():
    assert private_reads("def f(stream): return stream._front") == {"_front"}
    found = {path.name: private_reads(path.read_text()) for path in MODULES}
    assert {name: reads for name, reads in found.items() if reads and name not in BORROWERS} == {}


def test_nothing_depends_on_the_name_or_the_text_of_a_function():
    for path in (*MODULES, support.ROOT / "tests" / "support.py"):
        for word in ("co_name", "co_qualname", "getline", "getsource"):
            assert word not in path.read_text(), path


def test_only_two_modules_start_threads():
    starters = {path.name for path in MODULES if re.search(r"\bThread\(", path.read_text())}
    assert starters == {"threads.py", "lifeline.py"}
