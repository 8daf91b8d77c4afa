import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_helpers.quoting import shell_word

pytestmark = pytest.mark.quick


@given(st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=12))
def test_any_text_stays_text_on_one_line(text):
    word = shell_word(text)
    assert subprocess.check_output(["bash", "-c", f"printf %s {word}"]) == text.encode()
    assert word.isprintable()
