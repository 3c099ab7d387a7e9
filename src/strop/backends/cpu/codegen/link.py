"""Turns an ELF object without imports into an image that runs at any page-aligned address.

With this the runtime only maps bytes, and a cached model starts without LLVM.
"""

import struct
from collections.abc import Callable
from typing import NamedTuple

_ALLOCATED, _WRITABLE = 2, 1
_SYMBOL_TABLE, _RELOCATIONS = 2, 4
_FUNCTION = 2  # a symbol's type


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def _relative(word: int, target: int, place: int) -> int:
    return target - place


def _branch(word: int, target: int, place: int) -> int:
    return word | (target - place) >> 2 & 0x3FFFFFF


def _page(word: int, target: int, place: int) -> int:
    pages = (target >> 12) - (place >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(scale: int) -> Callable[[int, int, int], int]:
    return lambda word, target, place: word | (target & 0xFFF) >> scale << 10


_PAGE_OFFSET_SCALES = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # R_AARCH64_ADD and LDST8 to LDST128
_FIXES: dict[int, Callable[[int, int, int], int]] = {
    **dict.fromkeys([2, 4, 261], _relative),  # R_X86_64_PC32 and PLT32, R_AARCH64_PREL32
    **dict.fromkeys([282, 283], _branch),  # R_AARCH64_JUMP26 and CALL26
    275: _page,  # R_AARCH64_ADR_PREL_PG_HI21
    **{kind: _within_page(scale) for kind, scale in _PAGE_OFFSET_SCALES.items()},
}


def link(*objects: bytes) -> tuple[bytes, dict[str, int]]:
    """The image, and the offset of each named function in it. An object may use the functions of earlier ones."""
    image, functions = bytearray(), dict[str, int]()
    for elf in objects:
        _append(elf, image, functions)
    return bytes(image), functions


def _append(elf: bytes, image: bytearray, functions: dict[str, int]) -> None:
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [_Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * i)) for i in range(count)]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    starts = {}
    for number, section in enumerate(sections):
        if section.flags & _ALLOCATED and section.size:
            assert not section.flags & _WRITABLE, "generated code must have no global state"
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += content(section)

    symbol_table = next(section for section in sections if section.type == _SYMBOL_TABLE)
    names = content(sections[symbol_table.link])
    places = []
    for name_at, info, _, home, value, _ in struct.iter_unpack("<IBBHQQ", content(symbol_table)):
        name = names[name_at : names.index(0, name_at)].decode()
        assert home or not name or name in functions, f"generated code must not import {name}"
        places.append(starts.get(home, 0) + value if home else functions.get(name, 0))
        if info & 0xF == _FUNCTION:
            functions[name] = places[-1]

    for section in sections:
        if section.type == _RELOCATIONS and section.info in starts:
            for offset, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                place = starts[section.info] + offset
                (word,) = struct.unpack_from("<I", image, place)
                struct.pack_into("<I", image, place, _FIXES[kind](word, places[symbol] + addend, place) & 0xFFFFFFFF)
