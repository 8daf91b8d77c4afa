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
from pretrain.pipeline.sweep import expand
from pretrain.runs.loading import load_config
from tests.pretrain.small_runs import run_to_end
from tests.ranks import on_ranks
from tests.test_docs import ROOT, example

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TUTORIAL = ROOT / "docs" / "tutorial.md"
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_parses_and_every_link_leads_somewhere(page, monkeypatch):
    for words in commands(page):
        module, seen = importlib.import_module(f"pretrain.cli.{words[0]}"), []
        monkeypatch.setattr(module, "run", seen.append)
        assert main(words) == 0
        if words[0] in ("train", "submit", "plan") and not words[1].endswith(".yaml"):
            parse_config(words[1], seen[0].overrides)
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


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


def test_every_command_that_needs_only_this_machine_runs(texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "off")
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

    pages = [page for page in PAGES if page != TUTORIAL]  # whose commands build on its sweeps
    lines = dict.fromkeys(shlex.join(words) for page in pages for words in commands(page))
    here = [line for line in lines if not re.search("|".join(ELSEWHERE), line)]
    assert len(here) >= 20
    for line in here:
        line = re.sub(r"(milestone_every|init\.step)=\d+", r"\1=1", line)
        words = shlex.split(line.replace("openai-community/gpt2", "bytes"))
        words += SMALLER.get(words[0], [])
        if words[0] == "train" and Path("runs/mine").exists():
            config = load_config(words[1], words[2:])  # forked ranks spare the rest their imports
            on_ranks(config.parallel.ranks, train_in, tmp_path, config)
            assert latest_checkpoint(config.run_dir).step == 2, line
        else:
            assert main(words) == 0, line

    names = {}
    for page in ("data.md", "shards.md", "export.md"):
        exec(example(page, "python"), names)
    assert len(names["ids"]) == 4096
    assert names["sample"]["npy"][-1] == 256
    names["inputs"] = {"input_ids": torch.tensor([list(b"def ")]), "max_new_tokens": 2}
    exec(example("decoding.md", "python"), names)
    assert names["output"].shape == (1, 6)


def test_the_tutorials_files_make_fair_sweeps(texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("corpus").symlink_to(texts)
    saved = r"`(\w+\.(?:py|yaml))`[^\n]*\n\n```(?:python|yaml)\n(.*?)```"
    for name, content in re.findall(saved, TUTORIAL.read_text(), re.DOTALL):
        Path(name).write_text(content)
    findings = examine(load_config("large.yaml", ["model.layers=2"]), "encoding")
    assert {finding.level for finding in findings} == {"ok"}

    reports = [words for words in commands(TUTORIAL) if words[0] == "report"]
    for source, report in zip(("compare.yaml", "large.yaml"), reports, strict=True):
        folder, cells = expand(source, [], on_one_machine=False)
        runs = {cell.run_dir: cell for cell in cells}
        assert (folder, len(runs)) == (tmp_path / report[1], 12)
        assert runs[tmp_path / report[report.index("--baseline") + 1]].model.encoding == "alibi"
        shared = {repr((x.data, x.train, x.evaluation, x.model.length_scale)) for x in cells}
        assert len(shared) == 1
        assert cells[0].model.length_scale == "reach"
        # One run of each, with a tokenizer that needs no download.
        one = [f"model.encoding={cells[0].model.encoding}", "seed=0", "data.tokenizer=bytes"]
        assert main(["sweep", source, *one, "--site=site.yaml", "--dry-run"]) == 0
    assert "--gres=gpu:8\n" in Path("runs/large/run/slurm/train.sbatch").read_text()
