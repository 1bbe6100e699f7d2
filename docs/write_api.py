"""Writes api.md from the docstrings, so that it can be read in a plain clone."""

import inspect
import pathlib
import re
import textwrap
from collections.abc import Iterator

import prefetch

GROUPS = {
    "Streams": "py_prefetch prefetch_to_device double_buffer double_buffer_on_gpu Pipeline Stream "
    "Report StageReport",
    "Datasets": "DataLoader ArrayDataset Subset ConcatDataset Hosts Collate Pad Concat",
    "One batch": "pad_and_mask unpad gather_rows shard unshard to_device split_host_fields",
    "From jaxline and flax": "replicate unreplicate bcast_local_devices get_first pad_shard_unpad "
    "patch_jaxline",
}

INTRODUCTION = """# API

Every public name is in the `prefetch` package itself. The examples assume `import jax, prefetch`
and `import numpy as np`. `python -m docs.write_api` writes this page from the docstrings."""


def page() -> str:
    blocks = [INTRODUCTION]
    for title, names in GROUPS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            blocks.extend(_entry(name, getattr(prefetch, name)))
    return "\n\n".join(blocks) + "\n"


def _entry(name: str, thing: object) -> Iterator[str]:
    yield f"### {name}"
    if thing is not prefetch.Stream:  # Users do not construct one.
        yield _signature(name, thing)
    yield from _docstring(thing)
    for member, value in vars(thing).items() if inspect.isclass(thing) else ():
        if not member.startswith("_") and inspect.isroutine(value):
            yield f"#### {name}.{member}"
            yield _signature(member, getattr(thing, member))
            yield from _docstring(getattr(thing, member))
        elif not member.startswith("_") and isinstance(value, property):
            yield f"#### {name}.{member}"
            yield from _docstring(value)


def _signature(name: str, thing: object) -> str:
    assert callable(thing)
    given = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    text = textwrap.fill(f"{name}{inspect.Signature(bare)}", 96, subsequent_indent="    ")
    return f"```text\n{text}\n```"


def _docstring(thing: object) -> Iterator[str]:
    for paragraph in re.split(r"\n\n(?=\S)", inspect.getdoc(thing) or ""):
        heading, _, body = paragraph.partition(":\n")
        body = textwrap.dedent(body)
        if heading == "Examples":
            yield f"```pycon\n{body}\n```"
        elif heading in ("Args", "Attributes"):
            yield _list(body, "- `{}`: ")
        elif heading == "Raises":
            yield _list(body, "- Raises `{}`: ")
        elif heading == "Returns":
            yield f"Returns: {body}"
        else:
            yield paragraph


def _list(body: str, opening: str) -> str:
    return re.sub(r"^(\w+): ", lambda found: opening.format(found[1]), body, flags=re.MULTILINE)


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(page())
