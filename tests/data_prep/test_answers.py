"""Chats, and prompts with completions: which of their tokens are stored as targets."""

import csv
import gzip
import io
import json
import tarfile
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, processors

from data_prep.builtin import lookup
from data_prep.errors import DataError
from data_prep.inspection import counts, decoded_documents
from data_prep.preparation import assembly, tasks
from data_prep.prepare import Preparation, prepare
from data_prep.readers.chats import content_of
from data_prep.tokenization import tokenizer
from data_prep.tokenization.chat_template import ChatTemplate
from data_prep.tokenization.loading import load_tokenizer
from data_prep.tokenization.tokenizer import DocumentTokenizer
from data_prep.train_tokenizer import train_tokenizer
from tests.data_prep.corpora import save_tokenizer, small_bpe, stream, write_records

EACH = "{% for m in messages %}TURN{% endfor %}"
TURNS = EACH.replace("TURN", "<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n")
# transformers finds the answers by these tags, which we ignore.
TAGGED = "{{ bos_token }}" + EACH.replace(
    "TURN",
    "<|turn|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}"
    "{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }}<|end|>{% endif %}",
)


def chat(*contents, system=None):
    roles = ("user", "assistant")
    turns = [{"role": roles[n % 2], "content": x} for n, x in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def chat_tokenizer(folder, template=TURNS, added="<s> $A", **config):
    backend = small_bpe(added)
    backend.add_special_tokens(["<|turn|>", "<|end|>"])
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template} | config
    return save_tokenizer(backend, folder, **config)


def prepared(folder, records, name="out", **options):
    return prepare([write_records(folder, records)], folder / name, workers=1, **options)


def answers_of(dataset):
    return [document["answers"] for document in decoded_documents(dataset)]


@pytest.fixture(scope="module")
def tagged(tmp_path_factory):
    return chat_tokenizer(tmp_path_factory.mktemp("tagged"), TAGGED)


words = st.sampled_from(["The", " first", " ", "\n", "é", "🙂", "<|end|>", "</s>", "assistant\n"])
contents = st.lists(words, max_size=4).map(lambda x: "".join([*x, "."]))


@settings(max_examples=4)
@given(chats=st.lists(st.lists(st.tuples(contents, contents), min_size=1), min_size=5, max_size=9))
def test_ids_and_targets_are_those_that_transformers_gives(tmp_path_factory, tagged, chats):
    from transformers import AutoTokenizer

    chats = [chat(*sum(turns, ()), system="Be brief." * (n % 2)) for n, turns in enumerate(chats)]
    dataset = prepared(
        tmp_path_factory.mktemp("x"), [{"messages": x} for x in chats], tokenizer=tagged
    )
    theirs = AutoTokenizer.from_pretrained(dataset.tokenizer_dir)
    for messages, found in zip(chats, decoded_documents(dataset), strict=True):
        expected = theirs.apply_chat_template(
            messages, return_dict=True, return_assistant_tokens_mask=True
        )
        assert [dataset.bos_id, *found["tokens"], dataset.eos_id] == expected["input_ids"]
        assert [0, *found["targets"], found["eos_is_target"]] == expected["assistant_masks"]


@pytest.mark.parametrize(
    ("turn", "answers"),
    [
        ("<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n", ["B<|end|>", "D <|end|>"]),
        ("[{{ m.content | trim }} {{ eos_token }}", ["B </s>", "D </s>"]),
        ("{{ m.role }}:{{ m.content | lower | trim }}\n\n", ["b", "d</s>"]),
        ("{{ m.role }}:{{ m.content }}END\n", ["BEND", "D END</s>"]),
        ("{{ m.content }}<|end|></s>", ["B<|end|></s>", "D <|end|></s>"]),
        ("{{ m.content }}<|end|>\n{{ eos_token * loop.last }}", ["B<|end|>", "D <|end|>"]),
    ],
)
def test_the_targets_are_each_answer_and_what_ends_it(tmp_path, turn, answers):
    name = chat_tokenizer(tmp_path, EACH.replace("TURN", turn))
    record = {"messages": chat("A", "B", "B", "D ", "unanswered", system="S")}
    dataset = prepared(tmp_path, [record], tokenizer=name)
    assert answers_of(dataset) == [answers]
    assert counts(dataset)["answers"] == 2


def pieces_of(template, record):
    writer = ChatTemplate(DocumentTokenizer(small_bpe(), {"eos_token": "</s>"}))
    writer.source = template
    return writer.pieces(content_of(record, "text", 7), "chats.jsonl")


def test_reasoning_and_tool_calls_are_part_of_an_answer():
    template = EACH.replace(
        "TURN",
        "{{ m.role }}:{% if loop.last and m.role == 'assistant' %}({{ m.thought }}){% endif %}"
        "{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}</s>",
    )
    template += "{{ 'assistant:' if add_generation_prompt }}"
    messages = chat("Q", None, [{"type": "text", "text": "42"}], "A")
    messages[1]["tool_calls"], messages[2]["role"], messages[3]["thought"] = ["f"], "tool", "Hm"
    assert pieces_of(template, {"messages": messages}) == [
        ("user:Q</s>assistant:", False), ('["f"]</s>', True),
        ("tool:42</s>assistant:", False), ("(Hm)A</s>", True), ("", False),
    ]  # fmt: skip


def test_turns_of_a_prompt_or_of_weight_0_are_no_answers(tmp_path):
    messages = chat("A", "B", "C", "D")
    records = [{"prompt": messages[:3], "completion": messages[3:]}]
    records += [{"messages": [x | {"weight": int(x["content"] != "B")} for x in messages]}]
    dataset = prepared(tmp_path, records, tokenizer=chat_tokenizer(tmp_path))
    assert answers_of(dataset) == [["D<|end|>"]] * 2


@pytest.mark.parametrize(
    ("template", "extra", "cause"),
    [
        (EACH.replace("TURN", "{{ m.content }}|{{ m.content }}"), {}, "found exactly"),
        (EACH.replace("TURN", "{{ m.content | length }}:{{ m.content }}"), {}, "found exactly"),
        (EACH.replace("TURN", "{{ m.content | lower if m.role != 'user' }}"), {}, "message 1, of"),
        ("{{ messages[-2].content }}{{ messages[-1].content }}", {}, "leaves out message 1"),
        ("{{ raise_exception('No, thanks') }}", {}, "refuses this chat (No, thanks)"),
        (TURNS, {"tools": [{"name": "f"}]}, "leaves out the record's `tools`"),
        (TURNS, {"messages": [{"role": "assistant", "tool_calls": [1]}]}, "`tool_calls`"),
    ],
)
def test_a_template_that_hides_an_answer_or_its_prompt_is_refused(template, extra, cause):
    bad = pieces_of(template, {"messages": chat("A", "B", "C", "D")} | extra)
    assert (bad.reason, bad.number) == ("bad_chat", 7)
    assert cause in bad.problem


def test_answers_that_could_be_split_in_two_ways_are_refused():
    template = EACH.replace("TURN", "{{ m.content | replace('x', 'y') }};")
    assert (
        "found exactly" in pieces_of(template, {"messages": chat("Q", "x;Q;x", "Q", "x")}).problem
    )


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (
            None,
            "corpus.jsonl, line 2: the record is a chat, and the tokenizer has no chat template",
        ),
        ("{% for %}", "chat template is broken"),
        ("{{ messages.append(1) }}", "chat template is broken .*unsafe"),
    ],
)
def test_a_tokenizer_with_no_usable_template_stops_only_chats(tmp_path, template, cause):
    name, records = (
        chat_tokenizer(tmp_path, template),
        [{"text": "a"}, {"messages": chat("A", "B")}],
    )
    with pytest.raises(DataError, match=cause):
        prepared(tmp_path, records, tokenizer=name, skip_bad=True)
    assert counts(prepared(tmp_path, records[:1], tokenizer=name))["documents"] == 1


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": "Hi"}, "'messages' is a string, not an array"),
        ({"messages": [{"from": "human", "value": "Hi"}]}, "item 1 of 'messages' is not a message"),
        ({"messages": chat("A", [{"type": "image"}])}, "item 2 of 'messages'"),
        ({"messages": [{"role": "gpt", "content": "Hi"}]}, "the roles are 'gpt'"),
        ({"messages": chat("A", "\ud800")}, "half of a surrogate pair"),
        ({"prompt": "2 + 2 = ", "completion": 4}, "'completion' is a number"),
        ({"prompt": "2 + 2 = ", "completion": None}, "'completion' is null"),
        ({"prompt": "2 + 2 = "}, "no field 'text'"),
        ({"text": 1, "prompt": "a", "completion": "b"}, "'text' is a number"),
    ],
)
def test_a_bad_record_is_named(record, cause):
    assert cause in content_of(record, "text", 3).message("a.jsonl").partition("line 3: ")[2]


def test_a_record_with_text_reads_as_before_and_so_keeps_its_fingerprint(tmp_path):
    both = {"text": "Plain.", "messages": chat("A", "B"), "prompt": "a", "completion": "b"}
    first = prepared(tmp_path, [both], tokenizer=chat_tokenizer(tmp_path))
    (tmp_path / "x").mkdir()
    second = prepared(
        tmp_path / "x", [{"text": "Plain."}], tokenizer=chat_tokenizer(tmp_path / "x", None)
    )
    assert (first.fingerprint, first.has_answers) == (second.fingerprint, False)
    assert json.loads((first.path / "manifest.json").read_text())["format_version"] == 1
    assert "no field 'promt'" in content_of(both, "promt", 1).problem


def test_a_token_that_spans_the_boundary_is_a_target(tmp_path, monkeypatch):
    backend = small_bpe()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    backend.add_special_tokens([AddedToken("<|go|>", rstrip=True)])
    pairs = [("The ", "first"), ("The", " 9"), ("The ", "9"), ("a<|go|>", " 9"), ("<s>a", "9</s>")]
    records = [{"prompt": a, "completion": b} for a, b in pairs]
    dataset = prepared(tmp_path, records, tokenizer=save_tokenizer(backend, tmp_path))
    assert answers_of(dataset) == [[f"{x}</s>"] for x in (" first", " 9", "9", "9", "9")]

    long = [("The first document. " * 200, False), ("naïve", True)] * 3
    whole = load_tokenizer(str(dataset.tokenizer_dir)).encode_answers(long)
    monkeypatch.setattr(tokenizer, "LONG_TEXT", 0)
    monkeypatch.setattr("data_prep.tokenization.long_text.PIECE", 4096)
    in_pieces = load_tokenizer(str(dataset.tokenizer_dir)).encode_answers(long)
    assert [x.tolist() for x in in_pieces] == [x.tolist() for x in whole]


def _table(records):
    return pyarrow.table({k: [x.get(k) for x in records] for record in records for k in record})


def _save_csv(records, path):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        rows = [[x if isinstance(x, str) else json.dumps(x) for x in r.values()] for r in records]
        csv.writer(file, delimiter=";").writerows([map(str.title, records[0]), *rows])


def _save_tar(records, path):
    with tarfile.open(path, "w") as tar:
        for number, record in enumerate(records):
            member, content = tarfile.TarInfo(f"{number}.json"), json.dumps(record).encode()
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


SAVERS = {
    "a.json": lambda records, path: path.write_text(json.dumps(records, indent=1)),
    "part-0.gz": lambda records, path: path.write_bytes(
        gzip.compress(write_records(path.parent, records).read_bytes())
    ),
    "a.parquet": lambda records, path: pyarrow.parquet.write_table(_table(records), path),
    "a.arrow": lambda records, path: pyarrow.feather.write_feather(_table(records), path),
    "a.tar": _save_tar,
    "a.csv": _save_csv,
}
PAIR = {"id": "1", "prompt": 'Say "é";\n', "completion": " é\r\n"}
CHAT = {"prompt": "ignored", "messages": chat("A", "B", system="S")}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_same_data_set(tmp_path, tagged, name):
    corpora = [[PAIR], [CHAT]] if name == "a.csv" else [[PAIR, {"text": "Plain."}, CHAT]]
    for number, records in enumerate(corpora):
        expected = prepared(tmp_path, records, f"expected{number}", tokenizer=tagged)
        SAVERS[name](records, tmp_path / name)
        found = prepare([tmp_path / name], tmp_path / f"found{number}", tokenizer=tagged, workers=1)
        assert (found.fingerprint, found.has_answers) == (expected.fingerprint, True)


def test_a_table_with_a_text_column_keeps_its_answers(tmp_path):
    (tmp_path / "a.csv").write_text("text,prompt,completion\nPlain.,,\n,2+2=,4\nShort row.\n")
    records = [{"text": "Plain."}, {"prompt": "2+2=", "completion": "4"}, {"text": "Short row."}]
    found = prepare([tmp_path / "a.csv"], tmp_path / "csv", workers=1, validation_share=0)
    assert found.fingerprint == prepared(tmp_path, records, validation_share=0).fingerprint


def test_a_lookups_symbols_stay_tokens_of_their_own(tmp_path):
    backend = small_bpe()
    backend.add_tokens([key + value for key in lookup.KEY_SYMBOLS for value in lookup.VALUES])
    folder = save_tokenizer(backend, tmp_path, eos_token="</s>")
    options = {"tokenizer": str(folder), "workers": 1, "validation_share": 0}
    dataset = prepare(["builtin:lookup/documents=1"], tmp_path / "out", **options)
    values = [text for text, is_answer in lookup.document(0, 127, 20, 1) if is_answer]
    assert answers_of(dataset) == [[*values[:-1], values[-1] + "</s>"]]


def test_a_table_s_title_is_no_column_of_chats(tmp_path):
    (tmp_path / "a.csv").write_text("Messages,\nid,text\n1,Plain.\n")
    (found,) = decoded_documents(prepare([tmp_path / "a.csv"], tmp_path / "out", workers=1))
    assert found["text"] == "Plain."


def test_stock_webdataset_reads_ids_and_flags_however_the_work_was_divided(tmp_path, monkeypatch):
    import webdataset

    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 64)
    monkeypatch.setattr(tasks, "_MIN_FILE_BYTES", 1)
    monkeypatch.setattr(assembly, "SHARD_BYTES", 5000)
    pairs = [("", "t" * 70), ("", "u" * 70), ("", "v"), ("é?", "é"), ("", "w"), ("p" * 400, "c")]
    records = [{"prompt": a, "completion": b} if a else {"text": b} for a, b in pairs]
    dataset = prepared(tmp_path, [*records, {"prompt": "a", "completion": ""}], validation_share=0)
    shards = sorted(map(str, dataset.path.glob("*.tar")))
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert [(x["npy"].tolist(), x["targets.npy"].tolist()) for x in samples] == [
        ([*f"{a}{b}".encode(), 256], [False] * len(a.encode()) + [True] * (len(b.encode()) + 1))
        for a, b in pairs
    ]
    assert (len(shards), dataset.manifest.skipped) == (2, {"empty": 1})
    assert vars(dataset.answers("train")) == {"count": 2, "targets": 147, "longest_text": 71}
    assert [len(ids) for ids in dataset.longest_first("train")] == [70, 70, 1, 1]


def test_copies_are_those_with_the_same_answers_and_no_template_moves_the_split(tmp_path, tagged):
    records = [{"prompt": "ab", "completion": "c"}, {"prompt": "a", "completion": "bc"}]
    records += [{"text": "abc"}, *({"messages": chat("Q", str(n))} for n in range(30))]
    splits = []
    for number, name in enumerate((tagged, chat_tokenizer(tmp_path))):
        options = {"tokenizer": name, "deduplicate": True, "validation_share": 0.5}
        dataset = prepared(tmp_path, records * 2, f"out{number}", **options)
        assert dataset.manifest.skipped == {"duplicate": len(records)}
        splits.append([dataset.locate("train", n)[0] for n in range(dataset.count("train"))])
    assert splits[0] == splits[1]


def test_a_changed_template_redoes_unfinished_work_and_makes_a_data_set_stale(tmp_path):
    name = chat_tokenizer(tmp_path)
    inputs, out = [write_records(tmp_path, [{"messages": chat("A", "B")}])], tmp_path / "out"
    Preparation(inputs, out, tokenizer=name).do_tasks(1)
    Path(name, "chat_template.jinja").write_text(TAGGED)
    assert answers_of(prepare(inputs, out, tokenizer=name, workers=1)) == [["B</s>"]]
    assert Preparation(inputs, out, tokenizer=name).is_prepared()
    Path(name, "chat_template.jinja").unlink()
    with pytest.raises(DataError, match="differs in its chat_template"):
        Preparation(inputs, out, tokenizer=name).is_prepared()


def test_the_data_set_s_tokenizer_prepares_more_chats_alike(tmp_path):
    named = [{"name": "rag", "template": "?"}, {"name": "default", "template": TAGGED}]
    first = prepared(tmp_path, [CHAT], tokenizer=chat_tokenizer(tmp_path, named, added=None))
    second = prepared(tmp_path, [CHAT], "second", tokenizer=first.tokenizer_dir)
    assert (first.bos_id, stream(first)[:1]) == (None, [0])  # only the template puts <s> first
    assert second.fingerprint == first.fingerprint


def test_a_tokenizer_can_be_trained_on_prompts_and_answers(tmp_path):
    records = [{"messages": chat("question", "reply")}, {"prompt": "cue ", "completion": "line"}]
    trained = train_tokenizer(
        [write_records(tmp_path, records * 5)], tmp_path / "t", vocab_size=300
    )
    assert [len(ids) for ids in trained.encode(["question", "reply", "cue", " line"])] == [1] * 4
