"""For tools that look for this file. The metadata is in pyproject.toml."""

import setuptools

setuptools.setup()
