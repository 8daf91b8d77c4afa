"""A source with answers: its sequences, and training on them."""

import json
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep import builtin
from data_prep.prepare import prepare
from data_prep.tokenization.loading import load_tokenizer
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.cli.main import main
from pretrain.data import cut_answers
from pretrain.data.batches import Mix, pack
from pretrain.data.loader import validation_sequences
from pretrain.data.packed_windows import PackedWindows
from pretrain.data.sources import Source, with_chat_template
from pretrain.errors import UserError
from pretrain.evaluation.tasks.corpus import documents
from pretrain.model.loss import IGNORED
from pretrain.training.preflight import preflight
from tests.data_prep.corpora import LIKE_LLAMA, save_sentencepiece, write_records
from tests.data_prep.test_answers import TURNS, chat, chat_tokenizer, prepared
from tests.pretrain.small_runs import assert_same_curve, in_layout, metrics_of, small_config

EOS = 256


def source_of(folder, contents, **options):
    """Each is a plain text, or a list of (text, is an answer)."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builtin.Facts, "texts", lambda _, numbers: (contents[n] for n in numbers))
        name = f"builtin:facts/documents={len(contents)}/length=128"
        dataset = prepare([name], folder / "out", workers=1, **{"validation_share": 0} | options)
    return Source("chats", dataset, 1, 0)


def pair(prompt, answer):
    return [(prompt, False), (answer, True)]


turns = st.builds(
    pair, st.text("pq", min_size=1, max_size=12), st.text("AB", min_size=1, max_size=4)
)
dialogues = st.lists(turns, min_size=1, max_size=3).map(lambda x: [y for turn in x for y in turn])


@settings(max_examples=15)
@given(
    answered=st.lists(dialogues, min_size=1, max_size=8),
    plain=st.lists(st.text("tu", min_size=1, max_size=40), max_size=2),
    length=st.integers(4, 24),
)
def test_an_epoch_has_each_answer_that_fits_once_and_after_its_whole_prompt(
    tmp_path_factory, answered, plain, length
):
    source = source_of(tmp_path_factory.mktemp("x"), answered + plain)
    windows, found = PackedWindows(source.dataset, "train", length, 0), Counter()
    batch = pack([windows.read(n) for n in range(windows.count)], length)
    for row, at in (batch.targets != IGNORED).nonzero().tolist():
        context = batch.tokens[row, at - batch.positions[row, at] : at + 1]
        found[(*context.tolist(), batch.targets[row, at].item())] += 1

    expected, cuts = Counter(), Counter()
    for text in plain:
        ids = (*text.encode(), EOS)
        expected.update(ids[n - n % length : n + 2] for n in range(len(text)))
    for pieces in answered:
        ids, end = (*"".join(text for text, _ in pieces).encode(), EOS), 0
        for number, (text, is_answer) in enumerate(pieces, 1):
            start, end = end, end + len(text) + (number == len(pieces))
            if is_answer:
                expected.update(ids[: n + 1] for n in range(start, min(end, length + 1)))
                cuts.update(lost=start > length, shortened=start <= length < end - 1)
    assert found == expected
    assert cut_answers.cut_answers(source, "train", length)[:2] == (cuts["lost"], cuts["shortened"])
    assert windows.tokens == sum(len(windows.read(n).tokens) for n in range(windows.count))


def test_documents_made_to_fill_a_sequence_do_so_under_the_default_packing(tmp_path):
    dataset = prepare(
        ["builtin:lookup/documents=40/length=32"], tmp_path / "a", validation_share=0, workers=1
    )
    mix = Mix([Source("a", dataset, 1, 0)], 128, 0, {})
    batch = pack([mix.read(n) for n in range(mix.windows[0].count)], 128)
    assert batch.positions.tolist() == [[*range(32)] * 4] * 10
    assert mix.windows[0].padding == 0


def test_a_long_document_takes_one_sequence_and_its_loss_is_told(tmp_path, monkeypatch):
    source = source_of(tmp_path, [pair("p", "A") + pair("q" * 99, "B")] * 40)
    assert Mix([source], 16, 0, {}).windows[0].count == 40
    assert (
        "80 answers in its train split, 40 are left out and 0 cut short"
        in cut_answers.cut_answers_notice(source, "train", 16)
    )
    assert cut_answers.cut_answers_notice(source, "train", 103) is None
    monkeypatch.setattr(cut_answers, "_MOST_DOCUMENTS", 7)
    assert "about 40 are left out" in cut_answers.cut_answers_notice(source, "train", 16)


@pytest.mark.parametrize("readme", [[], ["Read me."]])
def test_a_source_with_no_answer_that_fits_is_refused(tmp_path, readme):
    source = source_of(tmp_path, [pair("p" * 17, "A"), *readme])
    with pytest.raises(UserError, match=r"no answer of .* fits into 16 tokens"):
        Mix([source], 16, 0, {})
    assert Mix([source], 17, 0, {}).has_targets(range(2))


def test_validation_has_whole_prompts_or_does_not_take_place(tmp_path):
    contents = [pair(f"{n:{20 if n < 12 else 40}}", "A") for n in range(60)]
    source = source_of(tmp_path, contents, validation_share=0.5)
    readers = validation_sequences(source, small_config(None, tmp_path, "train.seq_len=32"))
    assert [np.flatnonzero(x().targets != IGNORED).tolist() for x in readers] == [[19, 20]] * 3
    assert validation_sequences(source, small_config(None, tmp_path, "train.seq_len=16")) == []

    contents += [f"Plain {n}." for n in range(9)]
    mixed = source_of(tmp_path / "mixed", contents, validation_share=0.5).dataset
    assert {text[:5] for text in documents([str(mixed.path)])} == {"Plain"}  # for perplexity


def test_a_run_keeps_the_template_that_wrote_its_chats(tmp_path):
    name = chat_tokenizer(tmp_path)
    text = prepared(tmp_path, [{"text": "Plain."}], "text", tokenizer=name)
    chats = prepared(tmp_path, [{"messages": chat("A", "B")}], "chats", tokenizer=name)
    paths = (f"data.sources.a.path={text.path}", f"data.sources.b.path={chats.path}")
    spec = preflight(small_config(None, tmp_path / "run", *paths))
    assert spec.tokenizer["chat_template.jinja"].decode() == TURNS


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """At 32 tokens most of its sequences have no target, and the rest only in their last half."""
    generator = random.Random(0)
    contents = [pair(f"{n:{generator.choice([24, 40, 40])}}", "AB") for n in range(60)]
    return source_of(tmp_path_factory.mktemp("sparse"), contents, validation_share=0.4)


def test_layouts_agree_and_a_batch_with_no_target_changes_nothing(sparse, data, tmp_path, capsys):
    keys = ("train.seq_len=32", "train.global_batch=2", "train.micro_batch=1", "train.steps=8")

    def config(name, *more):
        return small_config(sparse.dataset.path, tmp_path / name, *keys, *more)

    mix = Mix([sparse], 32, config("a").seed, {})
    counts = [[(mix.read(n).targets != IGNORED).sum() for n in (x, x + 1)] for x in range(0, 16, 2)]
    empty = [step for step, own in enumerate(counts, 1) if not any(own)]
    assert any(0 in own and any(own) for own in counts)  # one rank has nothing, and one has
    last = next(step for step in empty if step > 1 and step - 1 not in empty)

    stopped = [config(f"at{step}", f"train.stop_after={step}") for step in (last - 1, last)]
    mixed = (f"data.sources.a.path={sparse.dataset.path}", f"data.sources.b.path={data}")
    mixed += ("data.path=null", "train.steps=3")
    expected = in_layout(metrics_of, [config("one"), config("mixed", *mixed), *stopped])[:2]
    assert [row["step"] for row in expected[0] if row["loss"] is None] == empty
    assert all(row["loss"] > 0 for row in expected[1])
    assert 0 < expected[0][-1]["validation_loss"] < 6
    before, after = (latest_checkpoint(x.run_dir) for x in stopped)
    for state in ("weight", "exp_avg"):
        assert all(
            torch.equal(before.read(x, state), after.read(x, state)) for x in after.names(state)
        )

    for layout in ("parallel.data=2", "parallel.context=2"):
        configs = [config(layout[9:-2], layout), config(f"mixed-{layout[9:-2]}", *mixed, layout)]
        for found, reference in zip(in_layout(metrics_of, configs), expected, strict=True):
            assert_same_curve(found, reference)

    capsys.readouterr()
    for step, own in enumerate(counts, 1):
        assert main(["inspect", str(tmp_path / "one"), "--step", str(step), "--documents"]) == 0
        lines = capsys.readouterr().out.splitlines()
        assert [sum(json.loads(line)["targets"]) for line in lines] == own


def test_a_run_that_meets_chats_lets_their_template_write_special_tokens(tmp_path):
    plain = load_tokenizer(str(save_sentencepiece(tmp_path, **LIKE_LLAMA))).files()
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages %}{{m.content}}</s>{% endfor %}"
    )
    chat = [{"role": "user", "content": "x"}, {"role": "assistant", "content": "y"}]
    corpus = write_records(tmp_path, [{"messages": chat}])
    chats = Source(
        "chats", prepare([corpus], tmp_path / "out", tokenizer=tmp_path, workers=1), 1, 0
    )
    before = {name: content.encode() for name, content in plain.items()}
    configs = (x["tokenizer_config.json"] for x in (before, with_chat_template(before, [chats])))
    assert [json.loads(x)["split_special_tokens"] for x in configs] == [True, False]
