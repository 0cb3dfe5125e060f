"""Link the object files that LLVM makes for x86-64 Linux. Routines call nothing by name, so there is little to do."""

from __future__ import annotations

import struct
from typing import NamedTuple

_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_X86_64 = b"\x3e\x00"
_PROGBITS, _SYMTAB, _RELA = 1, 2, 4  # Kinds of section.
_WRITE, _ALLOC = 1, 2  # Flags of a section.
_GLOBAL_FUNCTION = 0x12
_ABSOLUTE_64 = 1  # The one kind of relocation in the large code model.


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Image:
    """Code and constants that are to lie in one stretch of read-only memory, which starts at a page."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._pointers: list[tuple[int, int]] = []  # Where an address belongs, and what it points to.

    def add(self, code: bytes) -> int | None:
        """Add an object file, and give the offset of its one function. None if it needs a full linker."""
        if not code.startswith(b"\x7fELF\x02\x01") or code[18:20] != _X86_64:
            return None
        (table,), (count,) = struct.unpack_from("<Q", code, 40), struct.unpack_from("<H", code, 60)
        sections = [_Section(*fields) for fields in _SECTION.iter_unpack(code[table : table + count * _SECTION.size])]

        def contents(section: _Section) -> bytes:
            return code[section.offset : section.offset + section.size]

        added, starts = bytearray(), dict[int, int]()
        for number, section in enumerate(sections):
            if section.flags & _ALLOC:
                if section.kind != _PROGBITS or section.flags & _WRITE:
                    return None
                added += bytes(-(len(self.data) + len(added)) % max(section.alignment, 1))
                starts[number] = len(self.data) + len(added)
                added += contents(section)
        symbols = [each for table in sections if table.kind == _SYMTAB for each in _SYMBOL.iter_unpack(contents(table))]
        places = [starts[home] + value if home in starts else None for _, _, _, home, value, _ in symbols]
        pointers = []
        for section in sections:
            if section.kind == _RELA and section.info in starts:
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(contents(section)):
                    if kind != _ABSOLUTE_64 or (place := places[symbol]) is None:
                        return None
                    pointers.append((starts[section.info] + offset, place + addend))
        functions = [place for place, symbol in zip(places, symbols, strict=True) if symbol[1] == _GLOBAL_FUNCTION]
        if len(functions) != 1:
            return None
        self.data += added
        self._pointers += pointers
        return functions[0]

    def at(self, base: int) -> bytearray:
        """The bytes, with the addresses that hold if they lie at `base`."""
        for offset, target in self._pointers:
            struct.pack_into("<Q", self.data, offset, base + target)
        return self.data
