"""Read an input file as records. Each is a text, an array of token ids, or a bad record."""

from .formats import locate, max_parts, read_records
from .records import Bad, InputStream, Pieces, Record

__all__ = ["Bad", "InputStream", "Pieces", "Record", "locate", "max_parts", "read_records"]
