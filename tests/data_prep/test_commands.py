import json
import subprocess
import sys

from data_prep.dataset import Dataset
from data_prep.preparation import tasks
from data_prep.prepare import prepare
from pretrain.cli.main import main
from tests.data_prep.corpora import TEXTS, json_lines, texts_of, write_corpus


def test_prepare_then_inspect(tmp_path, capsys):
    corpus, out = tmp_path / "corpus.jsonl", str(tmp_path / "data")
    corpus.write_bytes(json_lines([*TEXTS, ""], key="body").encode())
    options = ["--text-key", "body", "--workers", "2", "--validation-share", "0.5"]
    assert main(["prepare", str(corpus), "--out", out, *options]) == 0
    assert "read 7, skipped 1 (empty: 1)" in capsys.readouterr().out

    assert main(["inspect", out, "--json"]) == 0
    total = json.loads(capsys.readouterr().out)
    size = len("".join(TEXTS).encode())
    assert (total["documents"], total["tokens"], total["skipped"]) == (6, size, 1)
    assert total["splits"]["validation"]["documents"] > 0

    assert main(["inspect", out, "--documents"]) == 0
    documents = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert documents == [{"text": text, "tokens": list(text.encode())} for text in TEXTS]


def test_a_mistake_is_one_line_and_exit_status_2(tmp_path, capsys):
    corpus = write_corpus(tmp_path, ["fine", None])
    assert main(["prepare", str(corpus), "--out", str(tmp_path / "data")]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert f"{corpus}, line 2" in message
    assert main(["inspect", str(tmp_path / "data")]) == 2


def test_reading_a_data_set_imports_no_heavy_library():
    script = (
        "import sys, data_prep.dataset, data_prep.prepare, pretrain.cli.prepare;"
        "print(*{'torch', 'transformers', 'webdataset'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""


def test_parts_then_the_last_step_equal_one_go(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tasks, "MIN_TASK_BYTES", 1)
    line = ["prepare", str(write_corpus(tmp_path, TEXTS * 9)), "--deduplicate", "--out"]
    for part in ("2/3", "0/3", "1/3"):
        assert main([*line, f"{tmp_path}/parts", "--part", part]) == 0
    assert not (tmp_path / "parts").exists()
    assert main([*line, f"{tmp_path}/parts"]) == main([*line, f"{tmp_path}/whole"]) == 0
    done, _, total = capsys.readouterr().err.split()[:3]
    assert done == total
    assert Dataset(tmp_path / "parts").manifest == Dataset(tmp_path / "whole").manifest


def test_inspect_shows_lengths_and_verifies(tmp_path, capsys):
    texts = ["a" * length for length in (3, 4, 7, 4096, 4097, 70_000)]
    out = prepare([write_corpus(tmp_path, texts)], tmp_path / "data", validation_share=0.5).path
    assert main(["inspect", str(out), "--json", "--verify"]) == 0
    total = json.loads(capsys.readouterr().out)
    found = {
        row["from"]: (row["documents"], row["tokens"]) for row in total["lengths"] if row["tokens"]
    }
    assert found == {2: (1, 3), 4: (2, 11), 4096: (2, 8193), 65536: (1, 70_000)}
    assert list(total["share_over"].values()) == [x / 78_207 for x in (74_097, 70_000, 70_000)]
    assert main(["inspect", str(out)]) == 0
    assert "over 4K 94.7%, 16K 89.5%, 64K 89.5%" in capsys.readouterr().out

    with (out / "train-000000.tar").open("r+b") as file:
        file.write(b"x")
    assert main(["inspect", str(out), "--verify"]) == 2
    assert "fail their checksum (train-000000.tar)" in capsys.readouterr().err


def test_a_trained_tokenizer_compresses_and_loses_nothing(tmp_path):
    learned = "gated decay " * 50
    line = ["tokenizer", str(write_corpus(tmp_path, [learned, *TEXTS])), "--vocab-size", "280"]
    assert main([*line, "--out", f"{tmp_path}/bpe"]) == 0
    assert main([*line, "--out", f"{tmp_path}/bpe"]) == 2
    texts = [learned, "unseen: ঔ\x7f", *TEXTS]
    dataset = prepare(
        [write_corpus(tmp_path, texts)], tmp_path / "data", tokenizer=tmp_path / "bpe"
    )
    assert (dataset.vocab_size, texts_of(dataset.path)) == (280, texts)
    assert len(next(dataset.documents())) < 110


def test_a_full_disk_gets_one_line_and_leaves_no_half_file(tmp_path):
    (tmp_path / "a.txt").write_text("some words " * 100)
    line = f"ulimit -f 1; {sys.executable} -B -m pretrain tokenizer a.txt --out tok"
    result = subprocess.run(["bash", "-c", line], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 2
    assert "cannot write tok: File too large. Make room" in result.stderr
    assert not (tmp_path / "tok" / "tokenizer.json").exists()
