"""`--change` and `inspect --step`, against `init_from` and the tokens that were trained on."""

import contextlib
import io
import json
import re
import shutil

import pytest

from data_prep.dataset import Dataset
from data_prep.prepare import prepare
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.checkpoint.paths import checkpoint_path
from pretrain.cli.main import main
from pretrain.errors import UserError
from pretrain.model.loss import IGNORED
from pretrain.runs.metrics import read_metrics
from tests.pretrain.checkpoint.test_faults import flip_a_bit
from tests.pretrain.small_runs import assert_same_curve, assert_same_state, small_config
from tests.pretrain.steering import QUICK, Run, launch, train

KEYS = (
    *("model.encoding=rope+gape", "train.schedule=wsd", "train.warmup=0", "train.cooldown=0"),
    *("train.steps=6", "checkpoint.every=1", "data.allow_repeats=true"),
)
LONGER = ("train.seq_len=64", "train.global_batch=2")
NO_REPEATS = "data.allow_repeats=false"
PACKINGS = ("concatenate", "best_fit")


def run_in(folder, name, data, packing):
    keys = [f"data.sources.web.path={data}", f"data.packing={packing}"]
    return Run(None, folder / name, *KEYS, *keys)


def mixed(folder):
    return (*LONGER, f"data.sources.code.path={folder}/code", "data.sources.web.min_length=50")


def story(folder, data, packing):
    """Steps 1 and 2, then 3 and 4 at another length and batch size, then 5 and 6 in another mix."""
    from pretrain.data.loader import DataLoader

    def training(loader, step, read=DataLoader.training):
        batch = read(loader, step)
        (whole,) = batch.micro_batches
        seen.setdefault(step, (whole.tokens.tolist(), whole.targets.tolist()))
        return batch

    seen, DataLoader.training = {}, training
    run = run_in(folder, "run", data, packing)
    run.train("train.stop_after=2")
    shutil.copytree(run.folder, folder / "broken")
    run.train(*LONGER, "train.stop_after=4", change=True)
    log = run.train(*mixed(folder), change=True)

    keys = [x for x in (*QUICK, *run.keys) if not x.startswith("model.")]
    keys += ["train.steps=2", "init.optimizer=true", f"init_from={run.folder}"]
    for step, more in ((2, LONGER), (4, mixed(folder))):
        train(
            small_config(
                None, folder / f"from-{step}", *keys, *more, f"init.step={step}", sized=False
            )
        )

    broken = run_in(folder, "broken", data, packing)
    broken.train("train.global_batch=1", "train.stop_after=3", change=True)  # a wrong turn
    broken.train(*LONGER, "train.stop_after=3", change=True, rewind=2)
    flip_a_bit(checkpoint_path(broken.folder, 3) / "weights-00000.safetensors", -5)
    broken.train(*LONGER, "train.stop_after=4", change=True, rewind=2)  # its requeue
    broken.train(*mixed(folder), "train.stop_after=5", change=True)
    broken.train(*mixed(folder))
    return seen, log


@pytest.fixture(scope="module", params=PACKINGS)
def told(request, data, texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("change")
    prepare(sorted(texts.iterdir())[:3], folder / "code", validation_share=0, workers=1)
    run = run_in(folder, "run", data, request.param)
    return run, *launch(1, story, folder, data, request.param)


def test_a_change_is_what_a_new_run_from_that_step_does(told):
    run, _, log = told
    rows, folder = read_metrics(run.folder), run.folder.parent
    for step in (2, 4):
        expected = [row["loss"] for row in read_metrics(folder / f"from-{step}")]
        assert [row["loss"] for row in rows[step : step + 2]] == expected
    assert [row["tokens"] for row in rows] == [128 * step for step in range(1, 7)]
    sizes = latest_checkpoint(run.folder).architecture
    assert (sizes.encoding_options["gape"]["span"], sizes.trained_length) == (32, 64)
    assert "Documents may come again: web was read with another min_length" in log


def test_rewinds_requeues_and_damage_between_the_changes_leave_no_trace(told):
    run, broken = told[0].folder, told[0].folder.with_name("broken")
    assert_same_curve(read_metrics(broken), read_metrics(run), limit=0)
    assert_same_state(broken, run)
    assert latest_checkpoint(broken).phases == latest_checkpoint(run).phases
    assert read_metrics(broken / "rewound-1")[-1]["tokens"] == 2 * 128 + 32


def change_on_two_ranks(run, *keys):
    run.train(*keys, "parallel.data=2", change=True, rewind=4)


def test_another_layout_makes_the_same_change(told, tmp_path):
    run = told[0]
    copy = Run(None, shutil.copytree(run.folder, tmp_path / "copy"), *run.keys)
    launch(2, change_on_two_ranks, copy, *mixed(run.folder.parent))
    assert_same_curve(read_metrics(copy.folder), read_metrics(run.folder))


def inspected(run_dir, step, *flags):
    with contextlib.redirect_stdout(printed := io.StringIO()):
        assert main(["inspect", str(run_dir), f"--step={step}", *flags]) == 0
    return printed.getvalue()


def test_inspect_gives_the_tokens_that_were_trained_on_and_their_documents(told, data):
    run, seen, _ = told
    paths = {"web": data, "code": run.folder.with_name("code")}
    documents = {k: [[*x.tolist(), 256] for x in Dataset(v).documents()] for k, v in paths.items()}
    places = []
    for step, (tokens, targets) in seen.items():
        excerpts = list(map(json.loads, inspected(run.folder, step, "--documents").splitlines()))
        for number, row in enumerate(tokens):
            found = [token for x in excerpts if x["sequence"] == number for token in x["tokens"]]
            assert found == row[: len(found)]
            assert set(targets[number][len(found) :]) <= {IGNORED}
        for x in excerpts:
            whole = documents[x["source"]][x["document"]]
            assert (x["tokens"], x["length"]) == (whole[x["start"] : x["stop"]], len(whole))
            places += [(x["document"], n) for n in range(x["start"], x["stop"]) if step <= 4]
    assert {x["source"] for x in excerpts} == set(paths)
    if "data.packing=concatenate" in run.keys:  # by best fit, so small a source has one pool
        assert len(set(places)) == len(places) == 4 * 128
    assert len(json.loads(inspected(run.folder, 6, "--json"))["documents"]) == len(excerpts)
    assert "step 6: 2 sequences of 64 tokens" in inspected(run.folder, 6)


def test_what_is_refused(told, data, capsys):
    run, keys = told[0], mixed(told[0].folder.parent)
    for more, flags, message in [
        (["train.global_batch=8"], {}, "train.global_batch was 2 and is 8. Add --change"),
        (["data.sources.web.weight=2"], {}, "web.weight was 1.0 and is 2.0. Add --change"),
        ([], {"rewind": 2}, "train.seq_len was 32 and is 64"),
        (["data.sources.web.min_length=60", NO_REPEATS], {"change": True}, "would come again"),
        (["seed=1"], {"change": True}, "seed was 0 and is 1. Restore"),
        (["model.gape.span=64"], {"change": True}, "span was 32 and is 64. Restore"),
    ]:
        with pytest.raises(UserError, match=re.escape(message)):
            run.spec(*keys, *more, **flags)
    for words, message in [
        ([run.folder, "--step=7"], "has steps 1 to 6"),
        ([run.folder, "--step=0"], "has steps 1 to 6"),
        ([run.folder], "add --step N"),
        ([data, "--step=1"], "give the run_dir of a run"),
    ]:
        assert main(["inspect", *map(str, words)]) == 2
        assert message in capsys.readouterr().err


def test_submit_prepares_a_new_source_for_a_change(told, texts, tmp_path, capsys):
    run = shutil.copytree(told[0].folder, tmp_path / "run")
    line = ["submit", f"{run}/config.yaml", f"run_dir={run}", "train.steps=9", "--dry-run"]
    line += [f"data.sources.new.path={tmp_path}/new", f"data.sources.new.inputs={texts}"]
    assert main(line) == 2
    assert "add --change" in capsys.readouterr().err
    assert main([*line, "--change"]) == 0
    assert "train config.yaml --change &\n" in (run / "slurm/train.sbatch").read_text()
    assert (run / "slurm/prepare-new.sbatch").exists()
