"""Every code block and docstring example runs, and the public names stay as they are."""

import ast
import builtins
import collections.abc
import doctest
import inspect
import re
import textwrap
import typing

import jax
import numpy as np
import pytest

import prefetch
from tests import support
from tests.whole.pages import NEED_OTHER_LIBRARIES, run_page

PAGES = [support.ROOT / "README.md", *sorted((support.ROOT / "docs").glob("*.md"))]
REFERENCE = (support.ROOT / "docs" / "api.md").read_text()

pytestmark = pytest.mark.default_seeds


@pytest.mark.parametrize(
    "page", [p for p in PAGES if p.name not in NEED_OTHER_LIBRARIES], ids=lambda page: page.name
)
def test_a_page_runs(page):
    run_page(page)


def test_the_commands_and_files_that_the_docs_name_exist():
    text = "\n".join(page.read_text() for page in PAGES)
    targets = re.findall(r"^([\w-]+):", (support.ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) == set(targets)
    paths = re.findall(r"\b(?:examples|tests|docs|benchmarks)/[\w/]+\.\w+", text)
    assert paths and [path for path in paths if not (support.ROOT / path).exists()] == []


def test_the_modules_that_the_architecture_names_exist():
    names = re.findall(
        r"`(_[\w/]+(?:/|\.py))`", (support.ROOT / "docs/architecture.md").read_text()
    )
    assert names and [x for x in names if not (support.ROOT / "prefetch" / x).exists()] == []


def public():
    """Each public name, and each public member of a class."""
    for name in prefetch.__all__:
        yield name, (thing := getattr(prefetch, name))
        for member in dir(thing) if inspect.isclass(thing) else ():
            inherited = name == "DataLoader" and hasattr(prefetch.Pipeline, member)
            if not member.startswith("_") and not inherited:
                yield f"{name}.{member}", getattr(thing, member)


DOCUMENTED = {name: x for name, x in public() if callable(x) and ">>>" in (x.__doc__ or "")}


@pytest.mark.parametrize("name", DOCUMENTED)
def test_a_docstring_example_runs(name):
    names = {"jax": jax, "np": np, "prefetch": prefetch}
    test = doctest.DocTestParser().get_doctest(DOCUMENTED[name].__doc__, names, name, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(test).failed == 0


def describe(name, thing):
    if not callable(thing) or name == "Stream":  # Users do not construct a stream.
        return name
    signature = inspect.signature(thing)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def test_the_public_names_and_signatures_are_pinned():
    pinned = (support.ROOT / "tests" / "public_api.txt").read_text().splitlines()
    assert [describe(name, thing) for name, thing in public()] == pinned
    assert sorted(name for name in vars(prefetch) if name[0] != "_") == sorted(prefetch.__all__)


def test_the_reference_has_every_public_name():
    assert sorted(re.findall(r"^::: prefetch\.(\w+)$", REFERENCE, re.MULTILINE)) == prefetch.__all__


def test_the_reference_defines_every_type_of_ours_that_an_argument_has():
    used = set()
    for name, thing in public():
        function = thing.__init__ if inspect.isclass(thing) and name != "Stream" else thing
        if inspect.isfunction(function) and function.__code__.co_filename.endswith(".py"):
            (node,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
            used |= set(re.findall(r"(?<![\w'])[A-Z]\w*", ast.unparse(node.args)))
    known = {*dir(builtins), *dir(collections.abc), *dir(typing), *prefetch.__all__}
    defined = set(re.findall(r"`(\w+)`", REFERENCE.partition("## Types")[2]))
    assert "WorkerCount" in used and used - known - defined == {"ArrayLike", "Executor"}


def test_the_changelog_begins_with_this_version():
    versions = re.findall(r"^## (.*)", (support.ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert versions[0] == prefetch.__version__


def test_the_links_of_the_readme_lead_somewhere():
    """MkDocs checks those of the manual."""
    links = re.findall(r"\]\(([^)#]+)#?([^)]*)\)", PAGES[0].read_text())
    assert links
    for path, anchor in links:
        assert (support.ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (support.ROOT / path).read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
