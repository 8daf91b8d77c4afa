"""Prompts and scorers, against lm-eval's and against known cases."""

import importlib
import json
import random
import re
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from data_prep.builtin import facts
from pretrain.config.task_names import FACT_TASKS, PROMPT_TASKS
from pretrain.evaluation import intervals, scorers
from pretrain.evaluation.problems import ImpossibleError, PromptBuilder
from pretrain.evaluation.summary import gain_by_sample
from pretrain.evaluation.tasks import ruler_needles
from pretrain.evaluation.tasks.by_name import build_task, with_room_to_answer
from tests.pretrain.decoding.tiny import byte_tokenizer


@pytest.mark.parametrize("name", [name for name in PROMPT_TASKS if name not in FACT_TASKS])
def test_an_oracle_scores_100_and_a_blind_guess_0_at_the_length_asked(files, name):
    task = with_room_to_answer(name, build_task(name, files), byte_tokenizer())
    builder = PromptBuilder(name, task, 6000, byte_tokenizer(), chat=False, seed=0)
    problems = [builder.build(index) for index in range(12)]
    guesses = []
    for (problem, prompt), (other, _) in zip(problems, problems[1:] + problems[:1], strict=True):
        assert prompt.tokens == list(problem.text.encode())
        assert 0.9 * 6000 < len(prompt.tokens) + task.new_tokens <= 6000
        assert bytes(prompt.tokens[prompt.question :]).decode() == problem.question + problem.lead
        assert all(text in problem.context for text in (*problem.answers, problem.needle))
        # `vt`'s solved example has two spaces before its answer.
        assert task.score(f" {problem.target}"[: task.new_tokens], problem.answers) == 100
        guesses.append(task.score(other.target, problem.answers))
    assert sum(guesses) / 12 < 2
    assert PromptBuilder(name, task, 6000, byte_tokenizer(), False, 0).build(11) == problems[11]
    assert PromptBuilder(name, task, 6000, byte_tokenizer(), False, 1).build(11) != problems[11]
    with pytest.raises(ImpossibleError, match="needs at least"):
        PromptBuilder(name, task, 64, byte_tokenizer(), chat=False, seed=0)


def test_facts_are_unseen_and_a_guess_gets_one_in_eight():
    task = build_task("facts", {})
    builder = PromptBuilder("facts", task, 118, byte_tokenizer(), chat=False, seed=0)
    problems = [builder.build(index).problem for index in range(800)]
    trained_on = {facts.document(number, 127)[:100] for number in range(5000)}
    for problem in problems:
        assert len(problem.text) == 117
        assert problem.text[:100] not in trained_on
        assert set(facts.QUESTIONS[problem.text[-1]]) & set(problem.context) == {problem.target}
        assert task.score(problem.target, problem.answers) == 100
    guesses = [task.score(facts.QUESTIONS[x.text[-1]][0], x.answers) for x in problems]
    assert sum(guesses) / 800 == pytest.approx(12.5, abs=3.5)


@pytest.mark.parametrize(("length", "distractors"), [(128, 10), (2048, 130)])
def test_distractors_grow_with_the_length_and_leave_one_right_answer(length, distractors):
    task = build_task("facts_multikey", {})
    builder = PromptBuilder("facts_multikey", task, length, byte_tokenizer(), chat=False, seed=0)
    for problem, _ in map(builder.build, range(44)):
        found = [x for x in problem.context if x.isupper() or x.isdigit()]
        assert len(problem.text) == length - 1
        assert len(found) == 1 + distractors
        assert [x for x in found if x in facts.QUESTIONS[problem.text[-1]]] == problem.answers
        place = problem.context.index(problem.target) / len(problem.context)
        assert place == pytest.approx(problem.depth, abs=0.15)


@pytest.mark.parametrize(
    ("name", "low", "high"), [("needle_far", 0, 0.11), ("needle_near", 0.88, 1)]
)
def test_near_and_far(name, low, high):
    builder = PromptBuilder(name, build_task(name, {}), 4096, byte_tokenizer(), False, 0)
    for problem, _ in map(builder.build, range(20)):
        assert low <= problem.context.index(problem.needle) / len(problem.context) <= high


@pytest.fixture(scope="module")
def theirs():
    """lm-eval's RULER modules. One would download a sentence splitter, and is given ours."""
    import nltk

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nltk, "download", lambda *_: None)
        yield lambda name: importlib.import_module(f"lm_eval.tasks.ruler.{name}")


def masked(text):
    """Without what is drawn at random: the same prompt gives the same sentences, as often."""
    text = re.sub(r"\b[0-9a-f]{8}-[0-9a-f-]{27}", "UUID", text)
    text = re.sub(
        r"(?<=[rd]s for ).*?(?= is: )|(?<=[rds] for )(?!UUID)[^\n:?]*?(?= mentioned)", _words, text
    )
    text = re.sub(r"\d", "0", re.sub(r"\b[A-Z]{3,5}\b", lambda x: "V" * len(x[0]), text))
    return text[:100], text[-170:], Counter(re.findall(r"\S+|\n", text))


def _words(match):
    return "UUID" if match[0] == "UUID" else f"{match[0].count(', ') + 1} words"


def ours(name, files, size, length=4096):
    return build_task(name, files).make(random.Random(0), size, length, 0)


@pytest.mark.parametrize("name", ruler_needles.VARIANTS)
def test_needle_prompts_are_lm_evals(theirs, files, monkeypatch, name):
    module, generator = theirs("niah_utils"), theirs("prepare_niah")
    monkeypatch.setattr(generator, "sent_tokenize", ruler_needles.sentences)
    random.seed(0)
    essay, stock = Path(files["essays"]).read_text().split(), generator.get_haystack
    monkeypatch.setattr(
        module,
        "get_haystack",
        lambda type_haystack: essay if type_haystack == "essay" else stock(type_haystack),
    )
    monkeypatch.setattr(module, "get_tokenizer", lambda _: byte_tokenizer())
    monkeypatch.setattr(
        module,
        "generate_samples",
        lambda x, **y: generator.generate_samples(x, **y | {"num_samples": 1}),
    )
    sizes, make = [], generator.generate_input_output
    monkeypatch.setattr(
        generator, "generate_input_output", lambda n, *x, **y: sizes.append(n) or make(n, *x, **y)
    )
    (sample,) = getattr(module, name)(max_seq_lengths=[4096])["test"]
    problem = ours(name, files, sizes[-1])
    assert masked(problem.text)[::2] == masked(f"{sample['input']} {sample['gen_prefix']}")[::2]
    assert masked(problem.question)[0] == masked(sample["input"].rpartition("\n")[2])[0]
    assert (len(problem.answers), build_task(name, files).new_tokens) == (
        len(sample["outputs"]),
        128,
    )


def test_variable_tracking_is_lm_evals(theirs, files):
    make = theirs("vt_utils").generate_input_output
    (example, names), (text, _) = make(10, 1, 4, is_icl=True), make(20, 1, 4)
    expected = f"{example} {' '.join(names)}\n\n\n\n{text.rstrip()}"
    assert masked(ours("vt", files, 20).text) == masked(expected)


@pytest.mark.parametrize("length", [1024, 4096])
def test_word_counting_is_lm_evals(theirs, files, length):
    def shape(text, pattern):
        counts = sorted(Counter(re.findall(pattern, text)).values())
        return counts, re.sub(rf"(?:{pattern} ?)+", "…", text)

    module = theirs("cwe_utils")
    assert set(ruler_needles.words("noun", "adjective", "verb")) == set(module.WORDS)
    expected = module.generate_input_output(30, length)[1].replace("? Answer", "?\n\nAnswer")
    found, listed = ours("cwe", files, 30, length).text, r"\d+\. ([^\d\n]+?)(?= \d|\n)"
    assert shape(found, listed) == shape(expected, listed)

    expected = theirs("fwe_utils").generate_input_output(
        10**6, byte_tokenizer(), 400, vocab_size=length // 50
    )[0]
    found = ours("fwe", files, 400, length).text
    lines = [
        re.fullmatch(r"(.*?coded words\. )(.*?)(\n.*)", x, re.DOTALL) for x in (found, expected)
    ]
    shapes = [(x[1], sorted(Counter(x[2].split()).values()), x[3]) for x in lines]
    assert shapes[0] == shapes[1]


@pytest.mark.parametrize(
    ("name", "source", "size"), [("qa_1", "squad", 5), ("qa_2", "hotpotqa", 2)]
)
def test_questions_are_lm_evals(theirs, files, monkeypatch, name, source, size):
    module = theirs("qa_utils")
    monkeypatch.setattr(module, "download_json", lambda path: json.loads(Path(path).read_text()))
    text, answers = module.generate_input_output(
        0, size, *getattr(module, f"read_{source}")(files[source])
    )
    problem = ours(name, files, size)
    assert problem.answers == answers
    assert sorted(problem.text.split("\n")) == sorted(f"{text} Answer:".split("\n"))


@given(
    output=st.text('aB1 \t\n".,{', max_size=12),
    answers=st.lists(st.text("Ab1", min_size=1, max_size=2), min_size=1, max_size=3),
)
def test_scores_are_lm_evals(theirs, output, answers):
    from lm_eval.tasks.infinitebench.utils import process_results_kv

    for score in (
        theirs("common_utils").process_results,
        theirs("common_utils").process_results_part,
    ):
        expected = score({"max_length": 1, "outputs": answers}, [output])["1"]
        assert scorers.substring_recall(output, answers) == pytest.approx(100 * expected)
    expected = process_results_kv({"answer": answers[:1]}, [output])["score"]
    assert scorers.whole_word(output, answers[:1]) == 100 * expected


@pytest.mark.parametrize("name", ["qa_1", "qa_2"])
def test_a_question_takes_any_one_of_its_answers_as_in_nvidias_ruler(files, name):
    answers, score = ["in the 10th century", "10th century", "911"], build_task(name, files).score
    assert [score(x, answers) for x in ("The 10th Century.", "911", "In the 10th")] == [100, 100, 0]


def test_the_longest_list_of_common_words_fits_its_budget_in_bytes():
    longest = sorted(ruler_needles.words("noun", "adjective", "verb"), key=len)[-10:]
    answer = "".join(f" {n}. {word}" for n, word in enumerate(longest, 1))
    budget = with_room_to_answer("cwe", build_task("cwe", {}), byte_tokenizer()).new_tokens
    assert 120 < len(answer.encode()) <= budget


def test_f1_counts_wrong_names():
    assert scorers.variable_f1("VAR AAAAA, BBBBB and ZZZZZ", ["AAAAA", "BBBBB"]) == 80


def test_intervals_are_scipys():
    for hits in (0, 3, 20):
        expected = stats.binomtest(hits, 20).proportion_ci(method="wilson")
        found = intervals.mean([100] * hits + [0] * (20 - hits), 0, 100)
        assert found == pytest.approx((5 * hits, 100 * expected.low, 100 * expected.high))
    first, second = [50, 40, 75, 20.0], [45, 42, 50, 10.0]
    assert intervals.mean(first)[1:] == pytest.approx(
        stats.ttest_1samp(first, 0).confidence_interval()
    )
    paired = stats.ttest_rel(first, second).confidence_interval()
    assert intervals.paired_gain(first, second, 100)[1:] == pytest.approx(paired)
    assert intervals.paired_gain([0] * 100, [0] * 100, 100).high == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("name", ["cwe", "kv", "niah_single_1", "vt"])
def test_the_gold_token_is_the_answers_first(name):
    builder = PromptBuilder(name, build_task(name, {}), 2000, byte_tokenizer(), False, 0)
    example = builder.build(0)
    prompt, target = builder.forced(example)
    assert bytes(target).decode().startswith(example.problem.answers[0])
    assert bytes(prompt.tokens + target).decode() == example.problem.text + example.problem.target


def test_a_question_too_long_for_the_length_gives_way(files, tmp_path):
    entries = json.loads(Path(files["hotpotqa"]).read_text())
    entries[1]["context"][1][1] = ["long " * 200]
    (tmp_path / "hotpot").write_text(json.dumps(entries))
    task = build_task("qa_2", {"hotpotqa": f"{tmp_path}/hotpot"})
    assert (
        len(PromptBuilder("qa_2", task, 512, byte_tokenizer(), False, 0).build(1).prompt.tokens)
        <= 480
    )


def test_the_interval_over_documents_holds_the_truth():
    """One long document gives half of the passages, and each document has a level of its own."""
    generator, documents = random.Random(0), [0] * 16 + [1, 2, 3, 4] * 4
    found = []
    for _ in range(1000):
        levels = [generator.gauss() for _ in range(5)]
        values = [generator.gauss(levels[n], 0.5) for n in documents]
        found.append(intervals.mean_by_document(values, documents))
    assert 930 < sum(x.low < 0 < x.high for x in found) < 990
    assert intervals.mean_by_document(values, range(32)) == pytest.approx(intervals.mean(values))


def test_only_scores_that_can_tie_by_luck_leave_doubt_when_they_do():
    pairs = [({"score": n / 1000, "document": n},) * 2 for n in range(3)]
    for task in ("needle:likelihood", "a.py:A:likelihood", "inside", "perplexity"):
        assert gain_by_sample(task, pairs) == (0, 0, 0)
    assert gain_by_sample("needle", pairs).high == pytest.approx(63, abs=0.5)


def test_seeds_that_agree_do_not_hide_the_samples_doubt():
    assert intervals.over_seeds([intervals.Estimate(0, -70, 70)] * 2) == (0, -70, 70)
