"""Data for timing training steps, made with no download."""

import json
import sysconfig
from pathlib import Path

from data_prep.prepare import prepare
from data_prep.tokenization.tokenizer import END_OF_TEXT, ByteTokenizer


def one_long_document(folder: Path, tokenizer: str = "bytes", size: int = 1 << 21) -> Path:
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = "".join(path.read_text(encoding="utf-8") for path in sources)
    # A whole number of windows at every length that is a power of two, so that none is padded.
    (folder / "long.txt").write_bytes(text.encode("ascii", "ignore")[:size])
    prepare([folder / "long.txt"], folder / "data", tokenizer=tokenizer, workers=1)
    return folder / "data"


def padded_byte_tokenizer(path: Path, vocab_size: int) -> str:
    """Bytes, and tokens that no text gives: the model then has a real vocabulary's cost."""
    tokenizer = ByteTokenizer()
    content = json.loads(tokenizer.backend.to_str())
    unused = {f"<unused {n}>": n for n in range(tokenizer.vocab_size, vocab_size)}
    content["model"]["vocab"] |= {END_OF_TEXT: tokenizer.eos_id} | unused
    path.write_text(json.dumps(content), encoding="utf-8")
    return str(path)
