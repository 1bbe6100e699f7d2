"""Runs the code blocks of a page of the manual."""

import re

NEED_OTHER_LIBRARIES = ["migrating.md", "recipes.md", "torch.md"]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_page(page):
    names = {"__name__": "page"}
    for language, code in blocks(page):
        assert language in ("python", "pycon", "diff", "sh", "text")
        if language == "diff":
            code = "\n".join(line[1:] for line in code.splitlines() if not line.startswith("-"))
        if language in ("python", "diff"):
            exec(compile(code, page.name, "exec"), names)
    names.clear()
