"""The lookup tasks, against solvers that read only the text."""

import random
import re
import statistics
import string
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from data_prep.builtin import lookup
from pretrain.cli.main import main
from pretrain.decoding import PCD
from pretrain.decoding.decoder import Decoder
from pretrain.evaluation.intervals import clustered_mean, paired_gain
from pretrain.evaluation.problems import ImpossibleError
from pretrain.evaluation.summary import gain_by_sample, summarise
from pretrain.evaluation.tasks.lookup import Lookups, shape_of
from tests.pretrain.decoding.tiny import build, byte_tokenizer
from tests.pretrain.evaluation.test_evaluate import ids, run

PAIR = re.compile(r"([A-Z!$&?^~]+)([a-z0-9])")


class Solver(torch.nn.Module):
    """A model of bytes that gives `answer(pairs so far, key)` after a key."""

    def __init__(self, answer):
        super().__init__()
        self.answer, real = answer, build("alibi")
        self.config, self.device = real.config, real.device
        self.get_input_embeddings = real.get_input_embeddings

    def forward(self, input_ids, logits_to_keep, **_):
        logits = torch.zeros(len(input_ids), logits_to_keep, 257)
        for row, tokens in enumerate(input_ids.tolist()):
            for n in range(logits_to_keep):
                text = bytes(tokens[: len(tokens) - logits_to_keep + n + 1]).decode()
                if key := re.search(r"[A-Z!$&?^~]+\Z", text[-8:]):
                    logits[row, n, ord(self.answer(PAIR.findall(text), key[0]))] = 1
        return SimpleNamespace(logits=logits)


def result(name, length, answer, samples):
    rows = Lookups(name, length, byte_tokenizer(), False, 0).run(
        Solver(answer), Decoder(), range(samples)
    )
    head = {"task": name, "length": length, "decoder": "greedy"}
    return next(summarise(head | {"index": n} | row for n, row in enumerate(rows)))


def by_key(pairs, key):
    return dict(pairs).get(key, " ")


def by_elimination(pairs, _):
    left = Counter(value for (_, value), times in Counter(pairs).items() if times == 1)
    return left.most_common(1)[0][0]


@pytest.mark.parametrize(
    ("name", "left"), [("lookup", range(17, 33)), ("lookup_dense", range(20, 26))]
)
def test_a_solver_gets_100_and_a_guess_that_ignores_the_key_gets_chance(name, left):
    chance = statistics.fmean(100 / pairs for pairs in left)
    solved = result(name, 1000, by_key, 4)
    assert solved["low"] < solved["score"] == solved["high"] == 100
    guessed = result(name, 128, by_elimination, 300)
    assert guessed["chance"] == pytest.approx(chance)
    assert guessed["low"] < chance < guessed["high"] < 6.5


def test_a_solver_that_forgets_the_first_half_fails_there():
    found = result("lookup_dense", 1000, lambda pairs, key: by_key(pairs[100:], key), 8)
    assert found["low"] < 50 < found["high"]
    assert [found["by_depth"][x] for x in ("0.0", "0.3", "0.7", "1.0")] == [0, 0, 100, 100]


@given(st.sampled_from(["lookup", "lookup_dense"]), st.integers(96, 2000), st.integers(0, 10**6))
def test_a_sample_fills_its_length_and_leaves_half_of_its_pairs_unasked(name, length, index):
    sample = Lookups(name, length, byte_tokenizer(), False, 0).build(index)
    assert len(sample.context + sample.questions) == length
    pairs, asked = (PAIR.findall(bytes(x).decode()) for x in (sample.context, sample.questions))
    assert len(dict(pairs)) == len(pairs) >= max(16, 2 * len(asked))
    assert len(set(asked) & set(pairs)) == len(asked) >= 4
    if name == "lookup_dense":
        assert 4 * len(pairs) == pytest.approx(0.8 * length, abs=4)


def test_the_pairs_asked_for_lie_anywhere_in_unseen_filler():
    lookups = Lookups("lookup", 2000, byte_tokenizer(), False, 0)
    depths, seen = [], 0
    trained_on = next(lookup.filler(random.Random(0), "training", 1 << 21))
    for sample in map(lookups.build, range(30)):
        text = bytes(sample.context).decode()
        depths += [text.index(pair.key) / len(text) for pair in sample.asked]
        seen += PAIR.sub("", text)[:300] in trained_on
    assert stats.kstest(depths, "uniform").pvalue > 0.01
    assert not seen


def test_dense_keys_grow_only_when_they_run_out():
    assert [shape_of("lookup_dense", n).key_size for n in (163_844, 163_845, 1 << 20)] == [3, 4, 4]


def merging_tokenizer(*steps):
    """It would merge a key with its value, and marks the start of a text as SentencePiece does."""
    backend = Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence(list(steps))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    texts = [key + value for key in string.ascii_uppercase for value in "aeiou"]
    trainer = trainers.BpeTrainer(initial_alphabet=list(string.printable), show_progress=False)
    backend.train_from_iterator([*texts, "self return def"], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("chat", [False, True])
def test_a_pair_is_the_same_tokens_in_its_question_under_any_tokenizer(chat):
    tokenizer = merging_tokenizer()
    tokenizer.chat_template = "<{{ messages[0].content }}>"
    sample = Lookups("lookup", 500, tokenizer, chat, 0).build(0)
    assert len(sample.context + sample.questions) == 500
    for key, value in zip(sample.questions[::2], sample.questions[1::2], strict=True):
        assert sample.context.count(key) == 1
        assert sample.context[sample.context.index(key) + 1] == value
    assert not chat or re.fullmatch("<.*>", tokenizer.decode(sample.context), re.DOTALL)
    with pytest.raises(ImpossibleError, match="has none for 'A'"):
        Lookups("lookup", 500, merging_tokenizer(normalizers.Lowercase()), chat, 0)


def test_eval_answers_as_one_pass_a_question_would_and_reports_chance(saved, tmp_path, capsys):
    folder, model, out = saved("fox+qdecay"), build("fox+qdecay"), tmp_path / "out"
    options = ["--task=lookup,lookup_dense,lookup:inside", "--lengths=128", "--samples=2"]
    results, samples = run(folder, out, *options, "--decoder=greedy", "--decoder=pcd")
    assert len(results) == 5
    for row in (x for x in samples if x["index"] and x["output"]):
        decoder, text, given = PCD() if row["decoder"] == "pcd" else Decoder(), row["prompt"], []
        for pair in row["answers"]:
            best = decoder.logits(model, input_ids=ids(text + pair[:-1])).contrasted[0, -1].argmax()
            given.append(pair[:-1] + byte_tokenizer().decode([best]))
            text += pair
        assert row["output"] == ", ".join(given)
    assert "32 questions, chance 4.2" in capsys.readouterr().out
    assert main(["report", str(out), f"--out={tmp_path}/report.html"]) == 0
    assert "ignores the key, is 4.2 at 128" in (tmp_path / "report.html").read_text()

    for option, advice in [("--lengths=95", "at least 96"), ("--decoder=rerank", "asks many")]:
        run(folder, out, "--task=lookup", "--lengths=128", option, status=2)
        assert advice in capsys.readouterr().err


@pytest.mark.parametrize(("samples", "beta"), [(4, (90, 10)), (8, (4, 1)), (32, (0.5, 0.5))])
def test_intervals_cover_the_mean_though_questions_fail_together(samples, beta):
    rng, truth = np.random.default_rng(0), 100 * beta[0] / sum(beta)
    scores = 100 * rng.binomial(16, rng.beta(*beta, (500, samples))) / 16
    found = [clustered_mean(row, 16 * samples) for row in scores.tolist()]
    assert statistics.fmean(x.low <= truth <= x.high for x in found) > 0.93


def test_a_tie_is_bounded_by_its_questions():
    sample = {"score": 100, "right": [True] * 25}
    # The rule of three: no event in 100 trials bounds its chance at 3%.
    assert gain_by_sample("lookup", [(sample, sample)] * 4) == pytest.approx((0, -3, 3), abs=0.1)
    assert gain_by_sample("lookup", [(sample, sample)]).high == pytest.approx(95)


def test_no_interval_is_empty():
    assert clustered_mean([100] * 4, 64) == pytest.approx((100, 86.3, 100), abs=0.05)
    assert clustered_mean([100], 16) == pytest.approx((100, 20.7, 100), abs=0.05)
    for found in (clustered_mean([93.75] * 4, 64), paired_gain([93.75] * 4, [87.5] * 4, 100)):
        assert found.low < found.score < found.high
