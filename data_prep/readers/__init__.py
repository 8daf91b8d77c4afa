"""Read an input file as records. Each is a text, a chat, token ids, or a bad record."""

from .formats import locate, max_parts, read_records
from .records import Bad, Chat, InputStream, Pieces, Record

__all__ = ["Bad", "Chat", "InputStream", "Pieces", "Record", "locate", "max_parts", "read_records"]
