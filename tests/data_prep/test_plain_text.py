import io
import struct
import sys
from pathlib import Path

import pytest

from data_prep.plain_text import as_text
from pretrain.cli.prompt_file import read_prompt
from pretrain.errors import UserError

pytestmark = pytest.mark.quick

WITH_BOM = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize("encoding", WITH_BOM)
@pytest.mark.parametrize("text", ["", "a", "一二\r\n🙂\r", "\ufeffa second mark is text"])
def test_only_the_byte_order_mark_is_dropped(text, encoding):
    stream = as_text(io.BufferedReader(io.BytesIO(f"\ufeff{text}".encode(encoding))))
    assert stream.read() == text


@pytest.fixture(params=["file", "stdin"])
def prompt(request, tmp_path, monkeypatch):
    def read(content):
        if request.param == "stdin":
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
            return read_prompt(Path("-"))
        (tmp_path / "prompt.txt").write_bytes(content)
        return read_prompt(tmp_path / "prompt.txt")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_prompt_gets_plain_line_ends_and_loses_the_last(prompt, encoding):
    assert prompt(" a\r\né\r🙂\u2028\n\r\n".encode(encoding)) == " a\né\n🙂\u2028\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("café".encode("latin-1"), "byte 3: not valid text"),
        ("a\ud83db".encode("utf-16", "surrogatepass"), "byte 4: not valid text"),
        (b"\x7fELF\x02\x01\0\0", "NUL byte"),
        (struct.pack("<3H", 40, 3000, 20000), "byte 2: not valid text"),
        (struct.pack("<3H", ord("["), 3000, 20000), "NUL byte"),
        (" \r\n".encode("utf-16"), "is empty"),
        (b"", "is empty"),
    ],
)
def test_a_prompt_that_is_no_text_is_refused(prompt, content, cause):
    with pytest.raises(UserError, match=cause):
        prompt(content)
