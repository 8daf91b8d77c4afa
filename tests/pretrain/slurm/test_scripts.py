"""What `submit --dry-run` and `fetch` do, with no Slurm."""

import json
import re
import subprocess
import tarfile

import pytest

from pretrain.checkpoint.finding import find_checkpoint
from pretrain.cli.main import main
from pretrain.config.files import shipped
from pretrain.errors import UserError
from pretrain.pipeline.stages import Machines, plan_stages
from pretrain.pipeline.sweep import expand, find_baseline
from pretrain.runs.loading import load_config
from pretrain.slurm.site import seconds
from tests.data_prep.sources.test_remote import site as web  # noqa: F401
from tests.hub import skip_without_the_hub
from tests.pretrain.decoding.tiny import build, byte_tokenizer

pytestmark = pytest.mark.quick


def dry_run(tmp_path, preset, *words):
    status = main(["submit", preset, f"run_dir={tmp_path}/run", "--dry-run", *words])
    return status, {x.stem: x.read_text() for x in tmp_path.glob("run/slurm/*.sbatch")}


def settings_of(tmp_path, script):
    """What the script's `pretrain stage` will read."""
    (archive,) = (x for x in tmp_path.glob("run/slurm/frozen-*") if x.name in script)
    with tarfile.open(archive) as files:
        return json.load(files.extractfile(re.search(r"pretrain stage (\S+\.json)", script)[1]))


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ("gpu", ["--nodes=8", "--ntasks-per-node=8", "--gres=gpu:h100:8", "--mem=0", "USR1@600"]),
        ("apptainer", ["--nodes=16", "--gres=gpu:4", "apptainer exec --nv --bind=/scratch"]),
        ("pyxis", ["--gpus-per-node=8", "--exclusive", "--container-image=/lustre/images"]),
        ("local", ["--nodes=2", "--ntasks-per-node=32"]),
    ],
)
def test_each_example_places_64_ranks(data, tmp_path, site, expected):
    status, scripts = dry_run(tmp_path, "64k-64xh100", f"data.path={data}", f"--site={site}")
    assert (status, set(scripts)) == (0, {"train", "export", "evaluate", "report"})
    assert [x for x in ["--ntasks=64", *expected] if x not in scripts["train"]] == []
    assert "gpu:" not in scripts["export"]
    assert "--ntasks=1\n" in scripts["evaluate"]
    for script in scripts.values():
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)


def test_the_large_study_is_planned_and_scripted(texts, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").symlink_to(texts)
    assert main(["plan", "study-360m"]) == 0
    assert "360," in capsys.readouterr().out
    status, scripts = dry_run(tmp_path, "study-360m", "--site=gpu")
    assert status == 0
    facts, score = (settings_of(tmp_path, scripts[x]) for x in ("tokenize-facts", "score"))
    assert facts["inputs"] == ["builtin:facts/documents=200000/length=4096"]
    assert score["settings"]["lengths"] == [4096, 8192, 16384, 32768, 65536]


def test_a_sweeps_dry_run_sums_up_its_scripts(texts, tmp_path, capsys):
    sweep = tmp_path / "run"
    keys = [f"data.inputs={texts}", f"data.path={tmp_path}/data", "--site=gpu"]
    assert dry_run(tmp_path, "125m", *keys, "data.tokenizer=bytes", "--prepare-only")[0] == 0
    keys += [f"run_dir={sweep}", "data.tokenizer=bytes", "evaluation.jobs=3", "--dry-run"]
    capsys.readouterr()
    assert main(["sweep", "125m", *keys, "parallel.data=4,8", "seed=0,1"]) == 0
    runs, kinds = (x.splitlines() for x in capsys.readouterr().out.split("\n\n"))
    assert [x.split(maxsplit=1) for x in runs[2:]] == [
        [x.name, "prepare, train, export, score, evaluate"] for x in sorted(sweep.glob("*=*"))
    ]
    scripts = {x.read_text(): x.stem for x in sweep.glob("*/slurm/*.sbatch")}
    scripts[(sweep / "slurm/report/report.sbatch").read_text()] = "report"
    rows = [x.split() for x in kinds[1:]]
    assert [x[1] for x in rows].count("train") == 2
    for count, kind, *options in rows:
        alike = (x for x in scripts if scripts[x] == kind)
        alike = (x for x in alike if all(f"#SBATCH {option}\n" in x for option in options))
        assert len({re.search("--job-name=.*", x)[0] for x in alike}) == int(count)
    assert sum(int(x[0]) for x in rows) == 1 + 4 * 4 + 1

    assert main(["status", str(sweep)]) == 0  # though that folder has scripts of its own
    assert "Runs: 4 unsubmitted." in capsys.readouterr().out


def test_a_sweep_lists_its_corpus_once(tmp_path, capsys):
    for split in ("train", "test"):
        (tmp_path / "corpus" / split).mkdir(parents=True)
        (tmp_path / "corpus" / split / "a.txt").write_text(f"some {split} text")
    keys = [f"data.inputs={tmp_path}/corpus", f"data.path={tmp_path}/data", "seed=0,1,2"]
    assert main(["sweep", "tiny", *keys, f"run_dir={tmp_path}/grid", "--dry-run"]) == 0
    out, err = capsys.readouterr()
    assert (out.count("prepare, train"), err.count("Took the train split")) == (3, 1)


def test_a_baseline_is_named_by_its_folder_or_by_its_keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = ["run_dir=grid", "data.path=data", "model.encoding=rope+gape,rope", "seed=3,4"]
    runs = [x.run_dir for x in expand("tiny", keys, on_one_machine=False)[1]]
    for text, seed in {
        "grid/encoding=rope,seed=4/": 4,
        "encoding=rope,seed=4": 4,
        "seed=4,model.encoding=rope": 4,
        "encoding=rope": 3,
    }.items():
        assert find_baseline(text, runs) == tmp_path / "grid" / f"encoding=rope,seed={seed}"
    for text in ("", "grid", "rope", "seed=3", "encoding=rope,seed=5"):
        with pytest.raises(UserError, match=r"one of: encoding=rope\+gape encoding=rope$"):
            find_baseline(text, runs)


def test_preparing_alone_checks_only_what_it_needs(texts, data, tmp_path, capsys):
    (tmp_path / "site.yaml").write_text("offline: true")
    keys = [f"data.path={tmp_path}/data", f"--site={tmp_path}/site.yaml", "--prepare-only"]
    keys += [f"staging_dir={tmp_path}/staged", "evaluation.corpus=az://box/unread"]
    for words, message in [
        ([f"data.path={data}"], "there is nothing to prepare"),
        ([f"data.inputs={texts}", "--rewind=5"], "leave out --rewind=5"),
        ([f"data.inputs={texts}", "data.tokenizer=some/model"], "the site is offline"),
    ]:
        assert dry_run(tmp_path, "64k-64xh100", *keys, *words) == (2, {})
        assert message in capsys.readouterr().err
    keys += [f"data.inputs={texts}", "data.tokenizer=bytes"]
    assert dry_run(tmp_path, "64k-64xh100", *keys[:2], *keys[3:])[0] == 2
    status, scripts = dry_run(tmp_path, "64k-64xh100", *keys)
    assert (status, list(scripts)) == (0, ["prepare"])


@pytest.mark.parametrize(
    ("keys", "folder"),
    [
        ("tasks=needle", "evaluation-200-f3b785"),
        ("tasks=needle every=50 gpu=0", "evaluation-200-f3b785"),
        (
            "tasks=[needle,perplexity] lengths=[128,256] decoders=[greedy,pcd] samples=7 chat=true "
            "corpus=builtin:python gate_floor=0.5 dtype=bfloat16 jobs=2",
            "evaluation-200-52a23f",
        ),
    ],
)
def test_results_are_looked_for_where_format_1_put_them(data, tmp_path, keys, folder):
    keys = [f"evaluation.{key}" for key in keys.split()]
    config = load_config("tiny", [f"run_dir={tmp_path}", f"data.path={data}", *keys])
    outputs = {stage.label: stage.output for stage in plan_stages(config, Machines())}
    assert outputs["evaluate"] == tmp_path / folder / "results.jsonl"


def test_slurms_forms_of_time():
    forms = {"90": 5400, "90:30": 5430, "1:02:03": 3723, "2-3": 183_600, "1-0:01": 86_460}
    assert {text: seconds(text) for text in forms} == forms


@pytest.mark.parametrize(
    ("site", "key", "message"),
    [
        ("partiton: gpu", "seed=0", "site.yaml:1: unknown key partiton; the nearest valid key is"),
        ("time: 2 days", "seed=0", "should be minutes, H:MM:SS or D-HH:MM:SS"),
        ("time: 5\nsave_seconds: 300", "seed=0", "leaves nothing before the warning"),
        ("cpu: {time: 10}\nsave_seconds: 600", "seed=0", "cpu.time leaves nothing"),
        ("options: [--no-requeue]", "seed=0", "would undo an option"),
        ("options: [--sig=USR1]", "seed=0", "would undo an option"),
        ("cluster: a,b", "seed=0", "should name one cluster"),
        ("cluster: a\ncpu: {options: [--clusters=b]}", "seed=0", "cannot wait for one on another"),
        ('account: "a\\n#SBATCH --x"', "seed=0", "Slurm cannot take"),
        ("", "parallel.tensor=4", "must be a multiple of parallel.tensor"),
        ("", "evaluation.tasks=nedle", "the nearest is needle"),
        ("", "evaluation.decoders=pdc", "there is no decoder 'pdc'"),
        ("", "evaluation.corpus=/no/such/corpus", "/no/such/corpus does not exist"),
        ("offline: true", "evaluation.tasks=qa_1", "run `pretrain fetch`"),
    ],
)
def test_a_mistake_is_found_before_anything_is_written(data, tmp_path, capsys, site, key, message):
    (tmp_path / "site.yaml").write_text(site)
    keys = [f"data.path={data}", f"staging_dir={tmp_path}/staged", key]
    assert dry_run(tmp_path, "tiny", *keys, f"--site={tmp_path}/site.yaml")[0] == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_an_offline_site_runs_on_what_fetch_staged_and_no_file_has_a_secret(web, tmp_path, capsys):  # noqa: F811
    build("llama").save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    keys = [f"data.inputs={web}/corpus/b.parquet?key=secret", f"data.path={tmp_path}/data"]
    keys += [f"staging_dir={tmp_path}/staged", "tracking.uri=https://me:secret@mlflow.invalid"]
    keys += [f"init.model={tmp_path}/model", f"init_from={tmp_path}/imported"]
    assert dry_run(tmp_path, "tiny", *keys, "--site=gpu")[0] == 2
    assert "run `pretrain fetch`" in capsys.readouterr().err
    assert main(["fetch", "tiny", *keys]) == 0
    assert find_checkpoint(tmp_path / "imported").architecture.width == 32

    (staged,) = tmp_path.glob("staged/*/files/*")
    before = staged.read_bytes()
    (tmp_path / "site" / "corpus" / "b.parquet").write_text("another revision")
    assert main(["fetch", "tiny", *keys]) == 0
    assert staged.read_bytes() == before

    status, scripts = dry_run(tmp_path, "tiny", *keys, "--site=gpu")
    assert status == 0
    prepare = settings_of(tmp_path, scripts["prepare"])
    assert prepare["inputs"] == [str(staged.parent)]
    assert prepare["tokenizer"] == f"{tmp_path}/imported/tokenizer"
    with tarfile.open(next(tmp_path.glob("run/slurm/frozen-*"))) as archive:
        assert {f"pretrain/configs/{name}.yaml" for name in shipped()} < set(archive.getnames())
        for name in ("config.yaml", "prepare.json", "evaluate.json"):
            assert not re.search(b"[=:]secret", archive.extractfile(name).read())
        assert b"secret" not in archive.extractfile("config.yaml").read()
    assert "=secret" not in "".join(scripts.values()) + capsys.readouterr().out


def test_a_tokenizer_is_staged_at_a_commit(texts, tmp_path, capsys):
    keys = [f"data.inputs={texts}", f"data.path={tmp_path}/data", f"staging_dir={tmp_path}/staged"]
    assert dry_run(tmp_path, "125m", *keys, "--site=gpu")[0] == 2
    skip_without_the_hub("openai-community/gpt2")
    assert main(["fetch", "125m", *keys]) == 0
    assert re.search("openai-community/gpt2: [0-9a-f]{40}", capsys.readouterr().out)
    script = dry_run(tmp_path, "125m", *keys, "--site=gpu")[1]["prepare"]
    assert settings_of(tmp_path, script)["tokenizer"].startswith(f"{tmp_path}/staged")
    assert not list(tmp_path.glob("staged/**/*.safetensors"))
