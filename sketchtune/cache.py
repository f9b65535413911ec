"""The cache on disk, which saves a later process from making the same thing again.

An entry is one file, named by its key. It is written under another name and then renamed, so processes need no locks.
Entries hold code, so only those that nobody but the user could have written are read. Whatever goes wrong with an
entry or the folder, the value is just made again.
"""

import hashlib
import json
import logging
import os
import pickle
import re
import stat
import sys
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from sketchtune.errors import Error
from sketchtune.forks import no_fork

FOLDER_VARIABLE, SIZE_VARIABLE = "SKETCHTUNE_CACHE_DIR", "SKETCHTUNE_CACHE_MB"
DEFAULT_MEGABYTES = 256  # some ten thousand kernels
SHARDS = 16  # subfolders, by a key's first digit. Each has its share of the limit, so that a write lists only one.

_Value = TypeVar("_Value")
_OURS = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+)?\.entry")  # whole or unfinished; no other file is ever removed
_PACKAGE = Path(__file__).parent
_IMPORTED = time.time_ns()  # the package imports this module before any other that makes code
_log = logging.getLogger(__name__)


def folder() -> Path:
    if given := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(given))
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "sketchtune")


def limit() -> int:
    """Return the most bytes that the entries may take. At 0 the cache is neither read nor written."""
    text = os.environ.get(SIZE_VARIABLE, "").strip() or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise Error(f"{SIZE_VARIABLE} must be a whole number of megabytes, or 0 for no cache, not {text!r}")
    return int(text) * 10**6


def key(*parts: object) -> str:
    """Return the key of what this code generator makes from these parts, which are plain data as in JSON."""
    return hashlib.sha256(json.dumps([_generator(), *parts]).encode()).hexdigest()


def cached(key: str, make: Callable[[], _Value]) -> _Value:
    """Return the value under a key, which is made and stored if there is none."""
    value: _Value | None = read(key)
    if value is None:
        write(key, value := make())
    return value


def read(key: str) -> Any:
    """Return the value under a key, or None."""
    if not limit():
        return None
    try:
        with open(path := _path(key), "rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError("another user could have written it")
            digest, packed = file.read(hashlib.sha256().digest_size), file.read()
        if digest != _digest(key, packed):
            raise OSError("it is damaged")
    except OSError as error:
        _log.debug("entry %s was not read: %s", key, error)
        return None
    with suppress(OSError):
        os.utime(path)  # which keeps it from eviction
    with no_fork():  # It may import.
        return pickle.loads(zlib.decompress(packed))


def write(key: str, value: object) -> None:
    """Store a value, and remove the entries that were used longest ago to make room for it."""
    if not (share := limit() // SHARDS) or _has_changed():
        return
    packed = zlib.compress(pickle.dumps(value), 1)
    if len(entry := _digest(key, packed) + packed) > share:
        return
    path = _path(key)
    unfinished = path.with_suffix(f".{os.urandom(8).hex()}.entry")
    try:
        for parent in (path.parent.parent, path.parent):
            parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(entry)
        unfinished.replace(path)
        _evict(path.parent, share)
    except OSError as error:
        _log.debug("entry %s was not written: %s", key, error)
        with suppress(OSError):
            unfinished.unlink()


def used_bytes() -> int:
    return sum(status.st_size for shard in range(SHARDS) for status in _entries(folder() / f"{shard:x}").values())


def _path(key: str) -> Path:
    return folder() / key[0] / f"{key}.entry"


def _digest(key: str, packed: bytes) -> bytes:
    """With the key in it, an entry under another's name counts as damaged."""
    return hashlib.sha256(key.encode() + packed).digest()


def _entries(shard: Path) -> dict[str, os.stat_result]:
    found = {}
    with suppress(OSError):
        for name in filter(_OURS.fullmatch, os.listdir(shard)):
            with suppress(FileNotFoundError):  # Another process has removed it.
                found[name] = os.stat(f"{shard}/{name}")
    return found


def _evict(shard: Path, share: int) -> None:
    for name, status in sorted(_entries(shard).items(), key=lambda entry: -entry[1].st_mtime_ns):
        if (share := share - status.st_size) < 0:
            (shard / name).unlink(missing_ok=True)


@cache
def _sources() -> list[Path]:
    """Return the package's files: its code, its templates and the trained model."""
    walk = os.walk(_PACKAGE)
    return sorted(Path(parent, name) for parent, _, names in walk if "__pycache__" not in parent for name in names)


@cache
@no_fork()
def _generator() -> str:
    """Return a digest of all the code that makes a kernel. No version number would tell an edited checkout apart."""
    import llvmlite
    import numpy

    digest = hashlib.sha256(repr([sys.version, os.uname().machine, llvmlite.__version__, numpy.__version__]).encode())
    for path in _sources():
        with suppress(OSError):  # such as an editor's lock, which is a link to nothing
            digest.update(hashlib.sha256(path.read_bytes()).digest() + os.fsencode(path.name))
    return digest.hexdigest()


def _has_changed() -> bool:
    """Whether the package was edited or upgraded under this process, whose code is then not what the key says."""
    now = time.time_ns()
    try:
        return any(_IMPORTED <= path.lstat().st_ctime_ns <= now for path in _sources())
    except OSError:
        return True
