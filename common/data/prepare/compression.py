"""Compressed files, known by their first bytes, as plain streams."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from typing import IO, Any, cast

import zstandard

DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
_ZSTD_FEED = 2048  # bytes at a time; they unpack to 64 MiB at the very most
_ZSTD_WINDOW = 2**31  # what `zstd --long=31` needs


def unpacked(file: IO[bytes]) -> IO[bytes]:
    """The content from its beginning: `file` itself if it is not compressed."""
    file.seek(0)
    head = file.read(10)
    file.seek(0)
    if head.startswith(b"\x1f\x8b"):
        return cast(IO[bytes], gzip.GzipFile(fileobj=file))
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):  # pzstd opens with a skippable frame
        return io.BufferedReader(_ZstdFrames(file), 2**18)
    if re.match(rb"BZh\d1AY&SY", head):
        return bz2.BZ2File(file)
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    return file


class _ZstdFrames(io.RawIOBase):
    """zstandard's own stream reader ends a cut file without a word."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=_ZSTD_WINDOW)
        self._frame = self._decompressor.decompressobj()
        self._ready = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            packed = (self._frame.eof and self._frame.unused_data) or self._file.read(_ZSTD_FEED)
            if not packed:
                if self._frame.eof:
                    return 0
                raise EOFError("the zstd stream ends in the middle of a frame")
            if self._frame.eof:
                self._frame = self._decompressor.decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        self._ready = self._ready[count:]
        return count
