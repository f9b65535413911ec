"""The file of a saved model, which is also what a pickled one holds.

    header     `HEADER`: the magic bytes, the format, the file's length, and a CRC-32 of all the rest
    index      its length in 8 bytes, then JSON: the target, the plan, the recipes, and each piece's offset and length
    pieces     the weights and then the machine code, each aligned; their offsets count from the end of the index

Only the magic bytes and the format's number keep their place in every later format.
"""

import io
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from sketchtune.errors import Error
from sketchtune.ir.dtypes import Array
from sketchtune.runtime.model.pages import zero_pages
from sketchtune.runtime.model.plan import Code, Parts, Plan, Recipe
from sketchtune.runtime.native import RuntimeCode, runtime
from sketchtune.runtime.processor import Check, check_for
from sketchtune.runtime.replacing import replacing
from sketchtune.target import Target
from sketchtune.target.abi import ALIGNMENT

FORMAT = 1
MAGIC = b"\x89sketchtune\r\n\x1a\n\0"  # as in PNG, with bytes that a transfer as text would change
HEADER, INDEX_LENGTH = struct.Struct("<16sIQI"), struct.Struct("<Q")
INDEX_START = HEADER.size + INDEX_LENGTH.size
LIBRARIES = ".so", ".o"  # the suffixes of an export
CHUNK = 1 << 18  # The checksum reads through a buffer of this size, which stays in L2. No weight becomes resident.


class Native(NamedTuple):
    """The machine code of a model for a CPU."""

    check: Check
    runtime: RuntimeCode
    kernels: Sequence[Code]


class Saved(NamedTuple):
    parts: Parts
    native: Native | None


def save(parts: Parts, codes: Sequence[Code], path: Path) -> None:
    if (suffix := path.suffix.lower()) in (".onnx", *LIBRARIES):
        other = "" if suffix == ".onnx" else ", or make a library for C with export"
        raise Error(f"a saved model is no {suffix} file; name one such as {path.with_suffix('.st')}{other}")
    with replacing(path, "the model") as stream:
        _write(parts, codes, stream)


def is_saved_model(path: Path) -> bool:
    """Whether a file can be read, and starts as a saved model does, in any format."""
    with suppress(OSError):
        if path.is_file():
            with open(path, "rb") as stream:
                return stream.read(len(MAGIC)) == MAGIC
    return False


def as_bytes(parts: Parts, codes: Sequence[Code]) -> bytes:
    _write(parts, codes, stream := io.BytesIO())
    return stream.getvalue()


def read(path: Path) -> Saved:
    """Check a file, and map it. The weights are views of the mapping."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise Error(f"cannot load {path}, which is not a file; give the path that the model was saved as")
        with open(path, "rb") as stream:
            _check(stream, str(path))
            return _parsed(np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))
    except OSError as error:
        raise Error(f"cannot load {path}: {error.strerror}") from None


def from_bytes(data: bytes) -> Saved:
    _check(io.BytesIO(data), "the pickle")
    (aligned := zero_pages(len(data)))[:] = np.frombuffer(data, np.uint8)
    return _parsed(aligned)


def _write(parts: Parts, codes: Sequence[Code], stream: BinaryIO) -> None:
    pieces: list[bytes | memoryview] = []
    end = 0

    def span(piece: bytes | memoryview) -> tuple[int, int]:
        nonlocal end
        start = end + -end % ALIGNMENT
        pieces.extend((bytes(start - end), piece))
        end = start + len(piece)
        return start, len(piece)

    index = {
        "target": parts.target,
        "plan": parts.plan.as_json(),
        "recipes": [recipe._asdict() for recipe in parts.recipes],
        "weights": [span(weight.data) for weight in parts.weights],
        "native": None,
    }
    if parts.target["kind"] == "cpu":

        def entry(code: Check | RuntimeCode | Code) -> dict[str, Any]:
            return code._asdict() | {"object_code": span(code.object_code)}

        check = check_for(Target.from_json(parts.target))
        index["native"] = {"check": entry(check), "runtime": entry(runtime().code), "kernels": list(map(entry, codes))}
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-(INDEX_START + len(text)) % ALIGNMENT)
    checksum, rest = 0, [INDEX_LENGTH.pack(len(text)), text, *pieces]
    for piece in rest:
        checksum = zlib.crc32(piece, checksum)
    stream.writelines([HEADER.pack(MAGIC, FORMAT, INDEX_START + len(text) + end, checksum), *rest])


def _check(stream: io.BufferedIOBase, name: str) -> None:
    """Refuse all but a whole model in a format that this release reads."""
    header, size = stream.read(HEADER.size), stream.seek(0, os.SEEK_END)
    fix = "copy it again, or compile and save the model anew"
    if not MAGIC.startswith(header[: len(MAGIC)]):
        hint = "read it with from_onnx, then compile and save it" if name.endswith(".onnx") else "give a file from save"
        raise Error(f"{name} is not a saved model; {hint}")
    if size < HEADER.size:
        raise Error(f"{name} is cut short: it has only {size} bytes; {fix}")
    _, version, length, expected = HEADER.unpack(header)
    if version > FORMAT:
        raise Error(f"{name} is in the newer format {version}, and this release reads {FORMAT}; upgrade sketchtune")
    if size < length:
        raise Error(f"{name} is cut short: it has {size:,} of its {length:,} bytes; {fix}")
    stream.seek(HEADER.size)
    checksum, chunk = 0, memoryview(bytearray(CHUNK))
    while count := stream.readinto(chunk):
        checksum = zlib.crc32(chunk[:count], checksum)
    if (version, size, checksum) != (FORMAT, length, expected):
        raise Error(f"{name} is damaged: it does not match its checksum; {fix}")


def _parsed(data: Array) -> Saved:
    start = INDEX_START + INDEX_LENGTH.unpack_from(data.data, HEADER.size)[0]
    index = json.loads(data[INDEX_START:start].tobytes())

    def piece(offset: int, length: int) -> Array:
        return data[start + offset : start + offset + length]

    def fields(entry: Mapping[str, Any]) -> dict[str, Any]:
        return {**entry, "object_code": piece(*entry["object_code"]).tobytes()}

    recipes, weights = [Recipe(**each) for each in index["recipes"]], [piece(*span) for span in index["weights"]]
    parts = Parts(index["target"], Plan.from_json(index["plan"]), recipes, weights)
    if not (native := index["native"]):
        return Saved(parts, None)
    kernels = [Code(**fields(kernel)) for kernel in native["kernels"]]
    return Saved(parts, Native(Check(**fields(native["check"])), RuntimeCode(**fields(native["runtime"])), kernels))
