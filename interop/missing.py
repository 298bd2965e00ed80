"""What a machine may lack, said in a way that tells its user what to do."""

import shutil


class Missing(RuntimeError):
    """A program, package or privilege is not there. The message says how to get it."""


def find_program(*names: str, install: str) -> str:
    """The path of the first of these programs that is installed."""
    found = next(filter(None, map(shutil.which, names)), None)
    if found is None:
        raise Missing(f"{names[0]} is not on PATH: {install}")
    return found
