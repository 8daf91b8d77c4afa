"""Decompress streams that lie end to end in one file, as `cat` and parallel compressors leave them.

Python's BZ2File and LZMAFile take a later stream that starts badly for the end of the file.
"""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

_READ_BYTES = 1 << 16


class MultiStream(io.RawIOBase):
    """The decompressed bytes of all of a file's streams.

    A multiple of `padding` zeros may follow any stream. With `tail`, any number may end the file.
    """

    def __init__(
        self, file: BinaryIO, decompressor: Callable[[], Any], padding: int = 0, tail: bool = True
    ) -> None:
        self._file, self._new, self._padding, self._tail = file, decompressor, padding, tail
        self._stream, self._is_done = decompressor(), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while len(buffer) and (packed := self._next_input()) is not None:
            if data := self._stream.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)
        return 0

    def _next_input(self) -> bytes | None:
        """The next bytes to decompress, or None at the end of the last stream."""
        if self._is_done:
            return None
        if self._stream.eof:
            return self._next_stream()
        if not self._stream.needs_input:
            return b""
        if packed := self._file.read(_READ_BYTES):
            return packed
        raise EOFError

    def _next_stream(self) -> bytes | None:
        packed, zeros = self._stream.unused_data, 0
        while not (start := packed.lstrip(b"\0")):
            zeros += len(packed)
            if not (packed := self._file.read(_READ_BYTES)):
                if zeros and not self._tail:
                    break
                self._is_done = True
                return None
        zeros += len(packed) - len(start)
        if zeros % self._padding if self._padding else zeros:
            raise OSError("there are zeros where a stream should begin")
        self._stream = self._new()
        return start
