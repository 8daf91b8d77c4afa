"""Follow the README and the docs as a new user would, with fewer steps and samples."""

import importlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from backports import zstd

from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.cli.main import main
from pretrain.config.files import parse_config
from pretrain.doctor.checks import examine
from pretrain.pipeline.sweep import expand, find_baseline
from pretrain.runs.loading import load_config
from tests.pretrain.small_runs import run_to_end
from tests.ranks import on_ranks
from tests.test_docs import MANUAL, ROOT, each_page, example

GUIDE = ROOT / "docs" / "guide.md"
SMALLER = {
    "train": ["train.steps=2", "validation.sequences=2"],
    "eval": ["--samples=2"],
    "generate": ["--max-new-tokens=4"],
    "tokenizer": ["--vocab-size=300"],
}
# These are only parsed here.
ELSEWHERE = {
    "HuggingFaceTB|/smol": "a download and minutes of work; test_import.py has the like",
    "--site|fetch |runs/long|runs/queued|evals/ruler": "Slurm; slurm/ has the like",
    "sweep |study|runs/pairs|runs/recall": "many runs, or one of them; test_sweep.py has the like",
    "exports/mean": "a longer run; test_averaging.py has the like",
    "runs/steered": "a run of some length; test_change.py and test_rewinding.py have the like",
    "runs/large|large.yaml": "the guide's sweeps, which a test below expands",
    "example.org": "a server; test_tracking.py has the like",
}


def commands(page):
    for block in re.findall(r"```(?:sh|bash)\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.replace("\\\n", "").splitlines():
            if line.lstrip().startswith("pretrain "):
                yield shlex.split(line, comments=True)[1:]


def train_in(folder, config):
    os.chdir(folder)
    os.environ.update(CUDA_VISIBLE_DEVICES="", MLFLOW_TRACKING_URI="off")
    run_to_end(config)


def follow(pages):
    """Run the pages' commands that need only this machine, in order. Return how many there were."""
    lines = dict.fromkeys(shlex.join(words) for page in pages for words in commands(page))
    here = [line for line in lines if not re.search("|".join(ELSEWHERE), line)]
    for line in here:
        line = re.sub(r"(milestone_every|init\.step)=\d+", r"\1=1", line)
        words = shlex.split(line.replace("openai-community/gpt2", "bytes"))
        words += SMALLER.get(words[0], [])
        if words[0] == "train" and Path("runs").exists():
            config = load_config(words[1], words[2:])  # forked ranks spare the rest their imports
            on_ranks(config.parallel.ranks, train_in, Path.cwd(), config)
            assert latest_checkpoint(config.run_dir).step == 2, line
        else:
            assert main(words) == 0, line
    return len(here)


def save_the_guides_files():
    saved = r"`(\w+\.(?:py|yaml))`[^\n]*\n\n```(?:python|yaml)\n(.*?)```"
    for name, content in re.findall(saved, GUIDE.read_text(), re.DOTALL):
        Path(name).write_text(content)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "off")
    return tmp_path


@each_page
def test_every_command_parses(page, monkeypatch):
    for words in commands(page):
        module, seen = importlib.import_module(f"pretrain.cli.{words[0]}"), []
        monkeypatch.setattr(module, "run", seen.append)
        assert main(words) == 0
        if words[0] in ("train", "submit", "plan") and not words[1].endswith(".yaml"):
            parse_config(words[1], seen[0].overrides)


def test_the_version_has_its_section_in_the_changelog(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    name, version = capsys.readouterr().out.split()
    assert name == "decay-pretrain" and f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_help_keeps_capitals_and_imports_nothing_heavy():
    script = (
        "import contextlib, sys; from pretrain.cli.main import COMMANDS, main\n"
        "for name in COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([name, '--help'])\n"
        "assert not {'torch', 'transformers', 'mlflow'} & set(sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "Send a run's metrics to MLflow or TensorBoard." in printed


def test_every_command_that_needs_only_this_machine_runs(texts, empty_folder):
    Path("books").symlink_to(texts)
    Path("web").mkdir()
    Path("web/a.jsonl.zst").write_bytes(zstd.compress(b'{"text": "A page."}\n'))
    Path("my_texts").mkdir()
    source = "".join(path.read_text() for path in sorted(texts.iterdir()))
    documents = (json.dumps({"text": source[300 * n :][:1500]}) + "\n" for n in range(600))
    Path("my_texts/all.jsonl").write_text("".join(documents))
    Path("slopes.py").write_text(example("architecture.md", "python"))
    Path("shift.py").write_text(example("encodings.md", "python"))
    Path("rooms.py").write_text(example("evaluation.md", "python"))

    assert follow([page for page in [*MANUAL, ROOT / "CHANGELOG.md"] if page != GUIDE]) >= 20

    names = {}
    for page in ("data.md", "../data_prep/README.md", "export.md"):
        exec(example(page, "python"), names)
    assert len(names["ids"]) == 4096
    assert names["sample"]["npy"][-1] == 256
    names["inputs"] = {"input_ids": torch.tensor([list(b"def ")]), "max_new_tokens": 2}
    exec(example("decoding.md", "python"), names)
    assert names["output"].shape == (1, 6)


def test_the_guide_runs_in_an_empty_folder(empty_folder, capsys):
    save_the_guides_files()
    assert follow([GUIDE]) >= 10
    assert "Nothing to mend." in capsys.readouterr().out
    assert "perplexity" in Path("first.html").read_text()


def test_the_guides_files_make_fair_sweeps(texts, empty_folder):
    Path("corpus").symlink_to(texts)
    save_the_guides_files()
    findings = examine(load_config("large.yaml", ["model.layers=2"]), "encoding")
    assert {finding.level for finding in findings} == {"ok"}

    sweeps = [words for words in commands(GUIDE) if words[0] == "sweep" and "--baseline" in words]
    assert [words[1] for words in sweeps] == ["compare.yaml", "large.yaml"]
    for _, source, *flags in sweeps:
        folder, cells = expand(source, [], on_one_machine=False)
        runs = {cell.run_dir: cell for cell in cells}
        assert len(runs) == 12
        assert f"`{folder.relative_to(empty_folder)}/report.html`" in GUIDE.read_text()
        baseline = find_baseline(flags[flags.index("--baseline") + 1], list(runs))
        assert runs[baseline].model.encoding == "alibi"
        shared = {repr((x.data, x.train, x.evaluation, x.model.length_scale)) for x in cells}
        assert len(shared) == 1
        assert cells[0].model.length_scale == "reach"
        # One run of each, with a tokenizer that needs no download.
        one = [f"model.encoding={cells[0].model.encoding}", "seed=0", "data.tokenizer=bytes"]
        assert main(["sweep", source, *one, "--site=site.yaml", "--dry-run"]) == 0
    assert "--gres=gpu:8\n" in Path("runs/large/run/slurm/train.sbatch").read_text()
