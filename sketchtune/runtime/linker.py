"""Linking an object file into this process.

On x86-64 that takes only a few kinds of relocation, which are applied here. A process that just runs a saved model then
never loads LLVM, whose pages would outweigh a small model. Other machines use LLVM's linker.
"""

import ctypes
import mmap
import os
import platform
import struct
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any, NamedTuple

from sketchtune.errors import Error
from sketchtune.forks import no_fork

# From the ELF specification and its supplement for x86-64.
_SECTION, _SYMBOL, _RELOCATION = (struct.Struct(f"<{fields}") for fields in ("IIQQQQIIQQ", "IBBHQQ", "QIIq"))
_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS = 2, 4, 8
_SHF_WRITE, _SHF_ALLOC = 1, 2
_R_64, _R_PC32, _R_PLT32, _R_GOTPCREL = 1, 2, 4, (9, 41, 42)

# Each symbol gets a stub within reach of a 32-bit offset: `jmp *2(%rip)`, `ud2`, and then the symbol's address.
_STUB, _JUMP = struct.Struct("<8sQ"), bytes.fromhex("ff25020000000f0b")

_library_numbers = count()


class Library(NamedTuple):
    """The addresses of some symbols, which stay loaded for as long as `memory` lives."""

    memory: object
    addresses: Mapping[str, int]


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int  # of a symbol table, the section with its names
    info: int  # of relocations, the section that they apply to
    alignment: int
    entry_size: int


def link(object_code: bytes, imports: Mapping[str, int], exports: Sequence[str]) -> Library:
    """Load an object file. A symbol that it lacks comes from `imports`, or else from the C library."""
    try:
        return (link_x86 if platform.machine() == "x86_64" else link_with_llvm)(object_code, imports, exports)
    except (AttributeError, OSError, RuntimeError) as error:  # The first is how ctypes reports a missing symbol.
        raise Error(f"the kernel's code could not be loaded: {error}") from None


def link_x86(object_code: bytes, imports: Mapping[str, int], exports: Sequence[str]) -> Library:
    table, number = struct.unpack_from("<40xQ12xH", object_code)
    sections = [_Section(*_SECTION.unpack_from(object_code, table + n * _SECTION.size)) for n in range(number)]

    def contents(section: _Section) -> bytes:
        return object_code[section.offset : section.offset + section.size]

    symbol_table = next(section for section in sections if section.kind == _SHT_SYMTAB)
    symbols, names = list(_SYMBOL.iter_unpack(contents(symbol_table))), contents(sections[symbol_table.link])
    starts, read_only_bytes, size = _placed(sections, len(symbols) * _STUB.size)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for n, start in starts.items():
        if sections[n].kind != _SHT_NOBITS:
            memory[start : start + sections[n].size] = contents(sections[n])

    addresses, by_name = [], {}
    for n, (name_at, _, _, home, value, _) in enumerate(symbols):
        name = names[name_at : names.index(0, name_at)].decode()
        if name and not home:
            address = imports[name] if name in imports else address_of(_process()[name])
        else:
            address = by_name[name] = base + starts.get(home, 0) + value
        addresses.append(address)
        _STUB.pack_into(memory, n * _STUB.size, _JUMP, address)

    for section in sections:
        if section.kind != _SHT_RELA or section.info not in starts:
            continue
        for offset, kind, n, addend in _RELOCATION.iter_unpack(contents(section)):
            at, stub, is_imported = starts[section.info] + offset, n * _STUB.size, not symbols[n][3]
            if kind == _R_64:
                struct.pack_into("<Q", memory, at, addresses[n] + addend)
            elif kind in _R_GOTPCREL:
                struct.pack_into("<i", memory, at, stub + len(_JUMP) + addend - at)
            elif kind == _R_PLT32 or (kind == _R_PC32 and not is_imported):
                struct.pack_into("<i", memory, at, (stub if is_imported else addresses[n] - base) + addend - at)
            else:
                raise RuntimeError(f"it has a relocation of the unknown type {kind}")
    if _process().mprotect(ctypes.c_void_p(base), ctypes.c_size_t(read_only_bytes), mmap.PROT_READ | mmap.PROT_EXEC):
        raise OSError(os.strerror(ctypes.get_errno()))
    return Library(memory, {name: by_name[name] for name in exports})


def _placed(sections: Sequence[_Section], start: int) -> tuple[dict[int, int], int, int]:
    """Return each loaded section's offset, the end of the pages that are never written, and the end of the rest."""
    starts, ends = {}, []
    for flags in (_SHF_ALLOC, _SHF_ALLOC | _SHF_WRITE):
        for n, section in enumerate(sections):
            if section.flags & (_SHF_ALLOC | _SHF_WRITE) == flags:
                starts[n] = start + -start % max(section.alignment, 1)
                start = starts[n] + section.size
        ends.append(start := start + -start % mmap.PAGESIZE)
    return starts, ends[0], ends[1]


def link_with_llvm(object_code: bytes, imports: Mapping[str, int], exports: Sequence[str]) -> Library:
    llvm, jit = _llvm_jit()
    builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    library = builder.link(jit, f"library{next(_library_numbers)}")
    return Library((library, jit), {name: library[name] for name in exports})


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@cache
def _process() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@cache
@no_fork()
def _llvm_jit() -> tuple[Any, Any]:
    from sketchtune.builder.cpu.toolchain import llvm

    return llvm(), llvm().create_lljit_compiler(use_jit_link=True)
