"""A user's task, as the manual has it, and RoPE's scalings at evaluation."""

import math
import re
import shutil
import tarfile
from pathlib import Path

import pytest

from pretrain.cli.main import main
from pretrain.errors import UserError
from pretrain.evaluation.request import Evaluation
from pretrain.hf.rescaled_model import _reads_rope
from pretrain.hf.rescaling import Rescaling
from pretrain.model.builtin_encodings import Rope
from pretrain.model.from_config import architecture_from
from pretrain.runs.loading import load_config
from tests.pretrain.decoding.tiny import BASE, build
from tests.pretrain.evaluation.test_evaluate import ids, run
from tests.test_docs import example

ROOMS = example("evaluation.md", "python")
OPTIONS = ("--lengths=300", "--samples=3")


@pytest.fixture(autouse=True)
def rooms(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rooms.py").write_text(ROOMS)


def log_probability(model, sample):
    tokens = ids(f"{sample['prompt']} {sample['answers'][0]}")
    chosen = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])
    return chosen[-len(sample["answers"][0]) :].sum().item()


def test_the_manuals_task_fills_the_length_and_takes_each_mode(saved):
    Path("rooms.py").write_text(f"{ROOMS}\n    def score(self, _, x):\n        return len(x[0])\n")
    tasks = "--task=rooms.py:Rooms,rooms.py:Rooms:likelihood,rooms.py:Rooms:inside"
    results, samples = run(saved("llama"), "out", tasks, *OPTIONS)
    assert [x["samples"] for x in results] == [3] * 3
    assert (results[0]["task"], results[0]["score"]) == ("rooms.py:Rooms", 3)
    for row in samples[3:6]:
        (guest,) = re.findall(r"Which room has (.*)\?", row["prompt"])
        assert f"{guest} has room {row['answers'][0]}.\n" in row["prompt"]
        assert 270 < row["prompt_tokens"] <= 294
        expected = log_probability(build("llama"), row)
        assert row["log_probability"] == pytest.approx(expected, rel=1e-4)


def test_a_file_runs_only_when_it_is_named_and_a_changed_one_needs_another_folder(saved, capsys):
    model = saved("nope")
    first = run(model, "out", "--task=rooms.py:Rooms", *OPTIONS)
    Path("elsewhere").mkdir()
    shutil.copy("rooms.py", "elsewhere")
    Path("rooms.py").write_text(f"{ROOMS}\nopen('ran', 'w').close()")
    assert run(model, "out", "--task=elsewhere/rooms.py:Rooms", *OPTIONS) == first
    assert len(run(model, "out", "--task=facts", *OPTIONS)[0]) == 2
    assert main(["report", "out"]) == 0
    assert "rooms.py:Rooms" in Path("report.html").read_text()
    assert not Path("ran").exists()
    run(model, "out", "--task=rooms.py:Rooms", *OPTIONS, status=2)
    assert "another version of the file for rooms.py:Rooms" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("task", "old", "new", "message"),
    [
        ("rooms.py", "", "", "write rooms.py:MyTask"),
        ("room.py:Rooms", "", "", "cannot read the task room.py"),
        ("rooms.py:Room", "", "", "has no class Room"),
        ("rooms.py:Rooms:rank", "", "", "cannot be scored by 'rank'"),
        ("rooms.py:Rooms,a/rooms.py:Rooms", "", "", "two files of tasks"),
        ("rooms.py:Rooms", "rng.choice", "rng.chose", "rooms.py:9: AttributeError"),
        ("rooms.py:Rooms", "def problem", "def make", "abstract method"),
        ("rooms.py:Rooms", "= 6", "= 0", "new_tokens is 0"),
        ("rooms.py:Rooms", "[rooms[guest]]", "rooms[guest]", "give a list of strings"),
        ("rooms.py:Rooms", "rng.randrange", "__import__('random').randrange", "only from `rng`"),
        ("rooms.py:Rooms", "new_tokens = 6", "score = lambda *_: True", "from 0 to 100"),
    ],
)
def test_a_wrong_task_is_refused_before_the_model_loads(task, old, new, message, capsys):
    Path("rooms.py").write_text(ROOMS.replace(old, new))
    run("./absent", "out", f"--task={task}", *OPTIONS, status=2)
    assert message in capsys.readouterr().err


def test_a_chain_freezes_the_file_and_names_its_results_by_it(data):
    keys = [f"data.path={data}", "evaluation.tasks=rooms.py:Rooms", "evaluation.every=50"]
    assert main(["submit", "tiny", *keys, "--dry-run"]) == 0
    out = Evaluation.of_run(load_config("tiny", keys), 1).out
    Path("rooms.py").write_text(ROOMS.replace("100", "200"))
    assert Evaluation.of_run(load_config("tiny", keys), 1).out != out
    with tarfile.open(next(Path().glob("runs/tiny/slurm/frozen-*"))) as archive:
        (name,) = (x for x in archive.getnames() if x.endswith("rooms.py"))
        assert archive.extractfile(name).read().decode() == ROOMS
        for file in ("config.yaml", "evaluate.json", "step-jobs.json"):
            assert f"{name}:Rooms" in archive.extractfile(file).read().decode()


@pytest.mark.parametrize(
    ("kind", "scaling", "keys"),
    [
        ("llama", "linear", {}),
        ("llama", "yarn", {"original_max_position_embeddings": 64}),
        ("rope", "yarn", {"original_max_position_embeddings": 64}),
        ("llama", "llama3", {"original_max_position_embeddings": 64}),
        ("llama", "ntk", {}),
    ],
)
def test_a_rope_scaling_gives_what_transformers_does(saved, kind, scaling, keys):
    options = [f"--rope-scaling={scaling}", "--rope-factor=4", *["--trained-length=64"] * len(keys)]
    keys = keys | ({"low_freq_factor": 1.0, "high_freq_factor": 4.0} if scaling == "llama3" else {})
    theirs = {"rope_scaling": {"rope_type": scaling, "factor": 4.0, **keys}}
    theirs = {"rope_theta": BASE * 4 ** (16 / 14)} if scaling == "ntk" else theirs
    same = {"rms_norm_eps": 1e-5, "max_position_embeddings": 256}
    reference, plain = build("llama", **theirs, **same), build("llama", **same)
    for model in (reference, plain):
        model.load_state_dict(build(kind, **same).state_dict())
    line = (saved(kind, **same), "out", "--task=rooms.py:Rooms:likelihood", *OPTIONS)
    for row in run(*line, *options)[1]:
        assert row["log_probability"] == pytest.approx(log_probability(reference, row), rel=1e-4)
        assert not math.isclose(row["log_probability"], log_probability(plain, row), rel_tol=1e-3)
    run(*line, status=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rope-scaling=yarn", "give both"),
        ("--rope-scaling=yarn --rope-factor=2", "give that as --trained-length"),
        ("--rope-scaling=linear --rope-factor=2 --trained-length=64", "has no effect"),
        ("--rope-scaling=longrope --rope-factor=2", "--rope-scaling is 'longrope'"),
    ],
)
def test_a_rope_scaling_that_cannot_be_is_refused(saved, options, message, capsys):
    run(saved("llama"), "out", "--task=facts", *OPTIONS, *options.split(), status=2)
    assert message in capsys.readouterr().err


def test_a_rope_scaling_needs_an_encoding_that_reads_it():
    yarn = Rescaling(rope_scaling="yarn", rope_factor=4)
    with pytest.raises(UserError, match="no RoPE to stretch"):
        yarn.of(architecture_from(load_config("tiny"), 257), "tiny")
    own = architecture_from(load_config("tiny", ["model.encoding=mine.py:Mine"]), 257)
    assert _reads_rope(yarn.of(own, "mine"), lambda site: Rope(site, **site.rope))
    assert not _reads_rope(yarn.of(own, "mine"), Rope)
