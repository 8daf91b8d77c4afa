import random
import re
import sysconfig
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_prep import builtin
from data_prep.builtin import facts, lookup
from data_prep.errors import DataError
from data_prep.preparation import tasks
from data_prep.prepare import prepare
from data_prep.sources.inputs import find_files

pytestmark = pytest.mark.quick


@given(st.integers(0, 10**9), st.integers(facts.SHORTEST_DOCUMENT, 3000))
def test_each_question_has_one_answer_in_its_document(number, size):
    text = facts.document(number, size)
    context, asked = text[:-12], text[-12:].split()
    assert len(text) == size
    assert sorted(question for question, _ in asked) == sorted("~^$?")
    kinds = {"~": "[A-H]", "^": "[I-P]", "$": "[Q-X]", "?": "[1-8]"}
    for question, answer in asked:
        assert re.findall(kinds[question], context) == [answer]


@given(st.integers(0, 1000), st.floats(0, 1))
def test_the_first_fact_lies_at_its_depth(seed, depth):
    context, answers = facts.example(random.Random(seed), 2000, depth)
    assert context.index(next(iter(answers.values()))) / 2000 == pytest.approx(depth, abs=0.03)


def test_a_version_always_generates_the_same_text():
    assert (facts.VERSION, facts.document(0, 60)) == (
        1,
        "the sun is yellow. W F the 8 sky is blue. K the  $W ?8 ~F ^K",
    )


def test_each_document_fills_a_sequence_however_the_work_is_split(tmp_path, monkeypatch):
    name = "builtin:facts/documents=300/length=64"
    whole = prepare([name], tmp_path / "whole", validation_share=0, workers=1)
    ids, documents = whole.read("train", 0, whole.tokens("train"))
    assert documents.tolist() == [number for number in range(300) for _ in range(64)]
    assert len({row.tobytes() for row in ids.reshape(300, 64)}) == 300

    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 4096)
    assert len(tasks.plan_tasks(find_files([name]), "text")) == 5
    split = prepare([name], tmp_path / "split", validation_share=0, workers=1)
    assert split.fingerprint == whole.fingerprint
    monkeypatch.chdir(tmp_path)  # the name is no path, so it means the same here
    assert prepare([name], "whole", validation_share=0).fingerprint == whole.fingerprint


@given(st.integers(0, 10**9), st.integers(1, 4), st.integers(2, 32), st.integers(0, 300))
def test_each_key_comes_once_as_a_pair_and_once_as_a_question(number, key_size, pairs, filler):
    length = 2 * pairs * (key_size + 1) + filler + 1
    name = f"builtin:lookup/pairs={pairs}/key_size={key_size}/length={length}"
    (pieces,) = builtin.parse_generated(name).texts(range(number, number + 1))
    text = "".join(piece for piece, _ in pieces)
    assert len(text.encode()) == length - 1
    found = re.findall(rf"([A-Z!$&?^~]{{{key_size}}})([a-z0-9])", text)
    given, asked = found[:pairs], found[pairs:]
    assert sorted(given) == sorted(asked)
    assert len({key for key, _ in given}) == len({value for _, value in given}) == pairs
    assert text.endswith("".join(key + value for key, value in asked))
    assert [piece for piece, is_answer in pieces if is_answer] == [value for _, value in asked]


def test_lookups_have_defaults_that_fit_the_length():
    for options, length, pairs in [("", 128, 20), ("/length=32", 32, 7), ("/key_size=3", 128, 15)]:
        (pieces,) = builtin.parse_generated(f"builtin:lookup{options}").texts(range(1))
        assert sum(len(piece) for piece, _ in pieces) == length - 1
        assert sum(is_answer for _, is_answer in pieces) == pairs


def test_a_version_always_draws_the_same_pairs():
    pairs = lookup.draw_pairs(random.Random(0), 3, 2, 50)
    assert (lookup.VERSION, pairs) == (1, [("!Q", "4", 31), ("!C", "w", 36), ("YQ", "n", 40)])


def test_python_is_the_standard_library():
    expected = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    assert [Path(file.location) for file in find_files(["builtin:python"])] == expected


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("builtin:facts", "builtin:facts/documents=10000/length=128"),
        ("builtin:pyton", "Write builtin:python"),
        ("builtin:facts/documents=0/length=128", "from 1 to"),
        ("builtin:facts/documents=5/length=21", "a length from 22"),
        ("builtin:facts/documents=5/length=9999999999", "a length from 22"),
        ("builtin:lookup/keys=3", "pairs=20/key_size=1"),
        ("builtin:lookup/length=1k", "plain numbers"),
        ("builtin:lookup/pairs=3/pairs=4", "each option once"),
        ("builtin:lookup/length=32/pairs=8", "pairs, .* from 2 to 7"),
        ("builtin:lookup/length=999/pairs=33", "pairs, .* from 2 to 32"),
        ("builtin:lookup/pairs=0", "pairs, .* from 2 to 31"),
        ("builtin:lookup/length=8", "a length from 9"),
        ("builtin:lookup/key_size=0", "a key_size from 1 to 8"),
    ],
)
def test_a_wrong_name_is_refused(name, advice):
    with pytest.raises(DataError, match=advice):
        find_files([name])
