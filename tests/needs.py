"""Skips for what a machine may lack. With WARP_REQUIRE_PEERS=1, as in CI, they are failures."""

import importlib
import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def missing(what):
    if os.environ.get("WARP_REQUIRE_PEERS") == "1":
        pytest.fail(f"required, but missing: {what}", pytrace=False)
    pytest.skip(f"needs {what}", allow_module_level=True)


def program(*names):
    """The path of the first of these programs that is installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    return found or missing(f"{names[0]} on PATH")


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        return missing(f"the Python package {name}")


def shared(relative):
    """A file of outside test data, kept beside the checkout. CI does not require it."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs {path}", allow_module_level=True)
    return path
