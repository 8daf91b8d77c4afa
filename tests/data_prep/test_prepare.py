import contextlib
import io
import lzma
import os
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st

from data_prep import prepare as preparing
from data_prep.errors import DataError
from data_prep.inspection import counts
from data_prep.preparation import assembly, tasks, tokenizing
from data_prep.prepare import Preparation, prepare
from data_prep.shards import writer
from tests.data_prep.corpora import (
    TEXTS,
    json_lines,
    save_tokenizer,
    small_bpe,
    stream,
    texts_of,
    write_corpus,
)

MANY = [f"document {number} " * (1 + number % 7) for number in range(200)]


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_documents_come_back_unaltered_in_input_order(tmp_path):
    (tmp_path / "book.txt").write_text("A book.\n")
    inputs = [write_corpus(tmp_path, TEXTS + MANY), tmp_path / "book.txt"]
    dataset = prepare(inputs, tmp_path / "new/data", validation_share=0.3)
    assert dataset.tokens("validation") > 0
    assert texts_of(dataset.path) == [*TEXTS, *MANY, "A book.\n"]


# webdataset leaves the files that it reads to the garbage collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_stock_webdataset_reads_every_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "SHARD_BYTES", 20_000)
    dataset = prepare([write_corpus(tmp_path, MANY)], tmp_path / "data", validation_share=0.3)
    shards = sorted(map(str, dataset.path.glob("*.tar")))
    assert len(shards) > 4
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode())
    assert sorted((int(sample["__key__"]), sample["npy"].tolist()) for sample in samples) == [
        (number, [*text.encode(), 256]) for number, text in enumerate(MANY)
    ]
    assert {sample["npy"].dtype for sample in samples} == {np.dtype("<u2")}


def test_the_bytes_depend_on_neither_workers_nor_time_nor_place(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "BATCH_DOCUMENTS", 3)
    inputs, tokenizer = [write_corpus(tmp_path, MANY)], save_tokenizer(small_bpe(), tmp_path)
    one = prepare(inputs, tmp_path / "one", tokenizer=tokenizer, workers=1)
    tomorrow = time.time() + 86_400
    monkeypatch.setattr(time, "time", lambda: tomorrow)
    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 100)
    five = prepare(inputs, tmp_path / "five", tokenizer=tokenizer, workers=5)
    assert contents(one.path) == contents(five.path)
    assert one.fingerprint == five.fingerprint


def test_the_fingerprint_follows_the_content(tmp_path):
    first = prepare([write_corpus(tmp_path, ["abc"])], tmp_path / "first")
    second = prepare([write_corpus(tmp_path, ["abd"])], tmp_path / "second")
    assert first.fingerprint != second.fingerprint


def test_copies_of_a_document_stay_on_one_side(tmp_path):
    dataset = prepare([write_corpus(tmp_path, MANY * 2)], tmp_path / "data", validation_share=0.25)
    train, validation = (
        set(bytes(id_ % 256 for id_ in stream(dataset, split)).split(b"\0")[:-1])
        for split in ("train", "validation")
    )
    assert not train & validation
    assert len(train) + len(validation) == 200
    assert 30 < len(validation) < 70


def test_training_is_never_left_empty(tmp_path):
    corpus = write_corpus(tmp_path, ["a", "b"])
    all_held_out = prepare([corpus], tmp_path / "all", validation_share=0.999999)
    none_held_out = prepare([corpus], tmp_path / "none", validation_share=0)
    assert stream(all_held_out) == [97, 256, 98, 256]
    assert stream(all_held_out, "validation") == []
    assert all_held_out.fingerprint == none_held_out.fingerprint


def test_every_record_is_written_or_counted_as_skipped(tmp_path):
    total = counts(prepare([write_corpus(tmp_path, ["ab", "", "c", ""])], tmp_path / "data"))
    assert (total["read"], total["documents"], total["skipped"]) == (4, 2, 2)
    assert total["skipped_by_reason"] == {"empty": 2}
    assert (total["tokens"], total["stored_tokens"]) == (3, 5)


@pytest.mark.parametrize(
    ("texts", "cause"), [([*MANY, None], "line 201"), ([""], "no text"), ([], "no text")]
)
def test_a_failure_leaves_no_data_set(tmp_path, monkeypatch, texts, cause):
    monkeypatch.setattr(tokenizing, "BATCH_DOCUMENTS", 3)
    corpus, environment = write_corpus(tmp_path, texts), dict(os.environ)
    with pytest.raises(DataError, match=cause):
        prepare([corpus], tmp_path / "data")
    assert list(contents(tmp_path)) == [Path(corpus.name)]
    assert os.environ.get("TOKENIZERS_PARALLELISM") == environment.get("TOKENIZERS_PARALLELISM")


def test_a_full_disk_is_one_message(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    corpus = write_corpus(tmp_path, TEXTS)
    with pytest.raises(DataError, match=r"cannot write .*data: No space left"):
        prepare([corpus], tmp_path / "data")
    assert list(contents(tmp_path)) == [Path(corpus.name)]


def test_only_an_empty_folder_is_replaced(tmp_path):
    corpus = write_corpus(tmp_path, TEXTS)
    (tmp_path / "data").mkdir()
    prepare([corpus], tmp_path / "data")
    before = contents(tmp_path)
    causes = {
        tmp_path: "not an empty folder",
        corpus: "not an empty folder",
        corpus / "data": "cannot write",
    }
    for out, cause in causes.items():
        with pytest.raises(DataError, match=cause):
            prepare([corpus], out)
    assert contents(tmp_path) == before


def test_names_that_mean_something_to_webdataset_are_only_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path, TEXTS).rename("pipe:a {1..2}.jsonl")
    dataset = prepare(["pipe:a {1..2}.jsonl"], Path("pipe:data.gz"))
    assert texts_of(dataset.path) == TEXTS
    assert str(tmp_path) not in (dataset.path / "manifest.json").read_text()


@pytest.mark.parametrize(
    "option",
    [{"workers": 0}, *({"validation_share": share} for share in (-0.1, 1, float("nan")))],
)
def test_options_out_of_range_are_refused(tmp_path, option):
    with pytest.raises(DataError, match=next(iter(option)).replace("_", "-")):
        prepare([write_corpus(tmp_path, TEXTS)], tmp_path / "data", **option)


@given(
    ordinal=st.integers(0, 10**12 - 1),
    size=st.integers(1, 700),
    dtype=st.sampled_from(["<u2", "<u4"]),
)
def test_a_sample_is_what_tarfile_and_numpy_would_write(ordinal, size, dtype):
    ids, array, archive = np.arange(size, dtype=dtype), io.BytesIO(), io.BytesIO()
    np.save(array, ids)
    member = tarfile.TarInfo(f"{ordinal:012d}.npy")
    member.size, member.mode = array.tell(), 0o444
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        tar.addfile(member, io.BytesIO(array.getvalue()))
        assert writer.member(ordinal, ids.tobytes(), ids.dtype) == archive.getvalue()


@settings(max_examples=15)
@given(
    texts=st.lists(st.none() | st.text("ab", max_size=5), max_size=40),
    deduplicate=st.booleans(),
    task_bytes=st.sampled_from([16, 64, 10_000]),
)
def test_every_record_is_accounted_for(tmp_path_factory, texts, deduplicate, task_bytes):
    texts, folder = [*texts, "abc"], tmp_path_factory.mktemp("accounts")
    kept, skipped = [], {}
    for text in texts:
        reasons = {"no_text": text is None, "empty": text == "", "too_short": len(text or "") < 2}
        reasons |= {"too_long": len(text or "") > 4, "duplicate": deduplicate and text in kept}
        if reason := next((name for name, holds in reasons.items() if holds), None):
            skipped[reason] = skipped.get(reason, 0) + 1
        else:
            kept.append(text)
    options = {"skip_bad": True, "min_tokens": 2, "max_tokens": 4, "deduplicate": deduplicate}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "MIN_TASK_BYTES", task_bytes)
        dataset = prepare(
            [write_corpus(folder, texts)], folder / "data", validation_share=0.3, **options
        )
    assert texts_of(dataset.path) == kept
    assert (dataset.manifest.read, dataset.manifest.skipped) == (len(texts), skipped)


def test_a_bad_line_in_a_later_part_has_its_line_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 1000)
    corpus = write_corpus(tmp_path, [*MANY[:150], None, *MANY[150:], 7])
    assert len(Preparation([corpus], tmp_path / "data").tasks) > 5
    with pytest.raises(DataError, match=r"corpus\.jsonl, line 151: .*null"):
        prepare([corpus], tmp_path / "data")


def test_many_small_inputs_make_few_files(tmp_path):
    for number in range(3000):
        (tmp_path / f"{number:04}.txt").write_text(f"text {number}")
    preparation = Preparation([tmp_path], tmp_path / "data")
    assert len(preparation.tasks) == 3
    assert texts_of(preparation.finish().path) == [f"text {number}" for number in range(3000)]
    assert len(contents(tmp_path / "data")) == 10
    assert Preparation([tmp_path], tmp_path / "data").is_prepared()


def results(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob(".data.partial/task-*")}


def test_a_killed_job_goes_on_at_its_unfinished_tasks(tmp_path):
    corpus = write_corpus(tmp_path, MANY * 300)
    script = (
        "import sys; from data_prep import prepare; from data_prep.preparation import tasks;"
        "tasks.MIN_TASK_BYTES = 1;"
        "prepare.prepare([sys.argv[1]], sys.argv[2], tokenizer=sys.argv[3])"
    )
    tokenizer = save_tokenizer(small_bpe(), tmp_path) + "/tokenizer.json"
    line = [sys.executable, "-c", script, corpus, tmp_path / "data", tokenizer]
    with subprocess.Popen(line) as job:
        while len(results(tmp_path)) < 3:
            assert job.poll() is None
            time.sleep(0.005)
        workers = psutil.Process(job.pid).children()
        job.kill()
    for worker in workers:  # they die with it
        with contextlib.suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.005)
    done = len(results(tmp_path))
    assert not (tmp_path / "data").exists()
    again = subprocess.run(line, capture_output=True, text=True, check=True)
    assert again.stderr.startswith(f"{done} of ")
    whole = prepare([corpus], tmp_path / "whole", tokenizer=tokenizer)
    assert contents(tmp_path / "data") == contents(whole.path)
    assert not (tmp_path / ".data.partial").exists()


@pytest.mark.parametrize("change", ["input", "tokenizer", "text_key", "skip_bad"])
def test_unfinished_work_is_not_mixed_into_other_data(tmp_path, change):
    corpus, options = tmp_path / "corpus.jsonl", {"skip_bad": True}
    corpus.write_text('{"text": "old", "title": "title"}\nbroken\n')
    Preparation([corpus], tmp_path / "data", **options).do_tasks()
    if change == "input":
        corpus.write_text(corpus.read_text().replace("old", "new"))
    other = {
        "tokenizer": save_tokenizer(small_bpe(), tmp_path),
        "text_key": "title",
        "skip_bad": False,
    }
    options |= {change: other[change]} if change in other else {}
    if change == "skip_bad":
        with pytest.raises(DataError, match="line 2"):
            prepare([corpus], tmp_path / "data", **options)
    else:
        found, fresh = (prepare([corpus], tmp_path / x, **options) for x in ("data", "fresh"))
        assert contents(found.path) == contents(fresh.path)


@pytest.mark.parametrize("step", ["run_jobs", "assemble", "rename_into_place"])
@pytest.mark.parametrize(
    ("rival", "cause"),
    [
        ({}, None),
        ({"min_tokens": 2}, "another job has just filled .*data .* differs in its min_tokens"),
        ({"min_tokens": 999}, "removed while this job used it, perhaps by another `prepare`"),
    ],
)
def test_the_loser_of_two_jobs_is_told_so(tmp_path, monkeypatch, capsys, step, rival, cause):
    corpus, real = write_corpus(tmp_path, TEXTS), getattr(preparing, step)

    def overtaken(*arguments):
        monkeypatch.setattr(preparing, step, real)
        with contextlib.suppress(DataError):  # the last rival finds no text, and clears up
            prepare([corpus], tmp_path / "data", **rival)
        return real(*arguments)

    monkeypatch.setattr(preparing, step, overtaken)
    if cause:
        with pytest.raises(DataError, match=cause):
            prepare([corpus], tmp_path / "data")
    else:
        assert texts_of(prepare([corpus], tmp_path / "data").path) == TEXTS
        assert "Another job has just prepared" in capsys.readouterr().err
    assert not (tmp_path / ".data.partial").exists()


def test_a_finished_data_set_is_recognised_and_never_changed(tmp_path):
    corpus = write_corpus(tmp_path, TEXTS)
    before = contents(prepare([corpus], tmp_path / "data").path)
    prepare([corpus], tmp_path / "data")
    with pytest.raises(DataError, match="differs in its tokenizer, deduplicate"):
        tokenizer = save_tokenizer(small_bpe(), tmp_path)
        prepare([corpus], tmp_path / "data", tokenizer=tokenizer, deduplicate=True)
    with pytest.raises(DataError, match="differs in its inputs"):
        prepare([write_corpus(tmp_path, MANY)], tmp_path / "data")
    assert contents(tmp_path / "data") == before


def test_tasks_of_an_older_version_are_not_reused(tmp_path, monkeypatch):
    corpus = tmp_path / "a.jsonl.xz"
    corpus.write_bytes(bytes(4).join(lzma.compress(json_lines([x]).encode()) for x in "ab"))
    with monkeypatch.context() as patch:
        patch.setattr("data_prep.prepare.TASK_FILE_VERSION", 1)
        patch.setattr("data_prep.readers.multistream.MultiStream._next_stream", lambda _: None)
        Preparation([corpus], tmp_path / "data").do_tasks(1)
    assert prepare([corpus], tmp_path / "data", workers=1).manifest.read == 2
