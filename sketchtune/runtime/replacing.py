"""Writing a file whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from sketchtune.errors import Error


@contextmanager
def replacing(path: Path, what: str) -> Iterator[BinaryIO]:
    """Lend a new file, which takes the place of `path` if the block succeeds.

    The old one is never written, so it stays whole for processes that have it mapped. Its permissions are kept.
    """
    final = Path(os.path.realpath(path))  # A link keeps pointing to the file.
    draft = final.parent / f".{final.name[:40]}.{os.urandom(6).hex()}.part"
    try:
        if final.exists() and not final.is_file():
            raise Error(f"cannot save {what} as {path}, which is not a file; choose another path")
        with open(draft, "xb") as stream:
            with suppress(FileNotFoundError):
                os.fchmod(stream.fileno(), stat.S_IMODE(final.stat().st_mode))
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(final)
    except OSError as error:
        raise Error(f"cannot save {what} as {path}: {error.strerror}; choose another path, or free space") from None
    finally:
        with suppress(OSError):
            draft.unlink()
