import sys

import pytest

import prefetch


def test_patch_jaxline_says_when_jaxline_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxline", None)
    monkeypatch.delitem(sys.modules, "jaxline.utils", raising=False)
    with pytest.raises(ModuleNotFoundError, match="jaxline"):
        prefetch.patch_jaxline()
