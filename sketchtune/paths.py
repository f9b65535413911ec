"""The path of a file, as a user gives it."""

import os
from pathlib import Path

from sketchtune.errors import Error


def path_of(given: object, taker: str) -> Path:
    """Check a path, and put the home folder for a leading `~`. `taker` is the function that was given it."""
    if not isinstance(given, str | os.PathLike):
        raise Error(f"{taker} takes the path of a file, not {type(given).__name__}; give a str or a pathlib.Path")
    if "\0" in (text := os.fsdecode(given)):
        raise Error(f"the path {text!r} holds a NUL; name another file")
    return Path(os.path.expanduser(text))
