"""Zip archives in memory."""

import io
import struct
import zipfile
import zlib
from typing import Any

from strop.errors import ModelError, UnsupportedError
from strop.files import limits

_FREE_TO_EXPAND = 1 << 24  # bytes; a small model may well be all zeros
_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError, OSError, struct.error)
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # its signature, and the lengths of the name and the extras that follow


class _Stream(io.RawIOBase):
    """As BytesIO, which would copy all the bytes."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._position = data, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if position < 0:
            raise OSError("it points before its start")
        self._position = position
        return position

    def read(self, size: Any = -1) -> bytes:
        part = self._data[self._position : None if size is None or size < 0 else self._position + size]
        self._position += len(part)
        return bytes(part)


class Archive:
    def __init__(self, data: memoryview) -> None:
        try:
            self._data, self._zip = data, zipfile.ZipFile(_Stream(data))
        except _ERRORS as error:
            raise ModelError(f"it is a zip archive that is damaged or cut short: {error}") from None
        self.members = {x.filename.replace("\\", "/"): x for x in self._zip.infolist()}

    def contents(self, name: str) -> memoryview:
        """A view of a member that is stored as it is, whose checksum is not tested. Any other is unpacked."""
        member = self.members[name]
        if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
            return memoryview(self.unpacked(name))
        start = member.header_offset + _LOCAL_HEADER.size
        if _LOCAL_HEADER.size <= start <= len(self._data):
            signature, *lengths = _LOCAL_HEADER.unpack_from(self._data, member.header_offset)
            start += sum(lengths)
            if signature == b"PK\x03\x04" and start + member.file_size <= len(self._data):
                return self._data[start : start + member.file_size]
        raise ModelError(f"its member {name!r} is not where its header says")

    def unpacked(self, name: str) -> bytes:
        """Never more than the header admits to. Only for these two methods does `zipfile` stop there."""
        member = self.members[name]
        what = f"its member {member.filename!r}"
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(f"{what} is not compressed in the usual way, by deflation: unpack the archive first")
        if member.file_size > _FREE_TO_EXPAND:
            limits.EXPANSION.check(member.file_size // len(self._data), f"the expansion of {what}")
        try:
            with self._zip.open(member) as file:
                content = file.read(member.file_size + 1)  # the checksum is tested on meeting the end
        except _ERRORS as error:
            raise ModelError(f"{what} cannot be unpacked: {str(error) or 'it is cut short'}") from None
        if len(content) != member.file_size:
            raise ModelError(f"{what} has {len(content):,} bytes, but its header says {member.file_size:,}")
        return content
