"""Give a trained model another encoding, or a length scale."""

import json
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from data_prep.prepare import prepare
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.cli.main import main
from pretrain.errors import UserError
from pretrain.hf.exporting.export import export
from pretrain.hf.importing.import_model import import_model
from pretrain.hf.loading import load_model
from pretrain.hf.rescaling import Rescaling
from pretrain.runs.metrics import read_metrics
from pretrain.runs.rows import read_rows
from pretrain.training.parent_check import starts_a_retrofit
from pretrain.training.preflight import preflight
from tests.pretrain.attempts import KEYS, attempt
from tests.pretrain.decoding import formulas
from tests.pretrain.decoding.tiny import PROMPTS, assert_close, build
from tests.pretrain.hf.importing.test_import import loss_of, saved
from tests.pretrain.small_runs import (
    PENALTY,
    SMALL,
    USER_ENCODING,
    USER_MIXING,
    assert_same_curve,
    small_config,
)

OWN_ROPE = """
from pretrain.model.builtin_encodings import Rope

class Default(Rope):
    pass

class Offered(Rope):
    def __init__(self, site):
        super().__init__(site, **site.rope)
"""


def trained(config):
    codes, log = attempt(config)
    assert set(codes) == {0}, log
    return log


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """A Llama and its import. Its RoPE base is not the default."""
    folder = tmp_path_factory.mktemp("imported")
    model = saved(folder / "source", "llama")
    import_model(str(folder / "source"), folder / "in")
    return model, folder


def from_import(data, imported, run_dir, *keys):
    start = [f"init_from={imported[1] / 'in'}", "train.steps=1", "validation.sequences=0"]
    return small_config(data, run_dir, *start, *keys, sized=False)


def test_a_retrofit_learns_with_the_defaults(texts, tmp_path):
    data = prepare([texts], tmp_path / "data", validation_share=0.1, workers=1).path
    keys = ["model.encoding=rope", "train.seq_len=32", "train.global_batch=16", "train.steps=150"]
    # At a higher rate, rounding decides how much room the parent leaves for a decay.
    trained(small_config(data, tmp_path / "base", *keys, "train.lr=3e-3"))

    def rows(name, *keys):
        keys = [f"init_from={tmp_path}/base", "train.seq_len=256", "train.global_batch=1", *keys]
        log = trained(small_config(data, tmp_path / name, "train.lr=3e-3", *keys))
        assert "Warning" not in log
        return read_metrics(tmp_path / name)

    (unchanged,) = rows("none", "train.steps=1", "train.lr=0")
    before = unchanged["validation_loss"]
    for name in ("rope+gape", "rope+qdecay"):
        keys = [f"model.encoding={name}", "train.only_gates=true", "train.steps=100"]
        first, *_, row = rows(name, *keys)
        assert (first["step"], first["tokens"]) == (0, 0)
        assert first["validation_loss"] == pytest.approx(before, abs=1e-3)
        assert row["validation_loss"] < before - 0.1
        assert max(x for key, x in row.items() if key.endswith("/rate")) > 0.01
    assert latest_checkpoint(tmp_path / "rope+gape").architecture.trained_length == 256
    for name, key in (("rope+gape", "model.gape.gain"), ("rope+qdecay", "model.decay.gain")):
        keys = [f"init_from={tmp_path / name}", f"{key}=1"]
        with pytest.raises(UserError, match=f"{key} was 100.0 and is 1.0"):
            preflight(small_config(data, tmp_path / "other", *keys))


@pytest.mark.parametrize(
    ("keys", "remedy"),
    [
        ("model.encoding=alibi+qdecay", "use model.encoding=rope+qdecay."),
        ("model.encoding=fox parallel.pipeline=2", "use model.encoding=rope+fox."),
        ("model.encoding=nope parallel.context=2 parallel.zero=3", "use model.encoding=rope."),
        ("model.layer_windows=4 parallel.tensor=2", "model.layer_windows was [] and is [4]"),
        ("model.encoding=alibi model.layer_windows=4", "rope+alibi, and undo this: model.layer_w"),
        ("model.rope.base=100", "model.rope.base was 1000000.0 and is 100.0"),
        ("model.encoding={}/own.py:Default", "Rope(site, **site.rope)"),
        ("model.encoding={}/own.py:Offered", None),
        ("model.encoding=rope+qdecay model.local_mixing=conv", None),
        (f"model.local_mixing={USER_MIXING}", "have your local mixing start as the identity"),
        ("model.encoding=rope+fox+qdecay train.dtype=bfloat16", None),
    ],
)
def test_a_change_of_the_parents_logits_is_said(data, imported, tmp_path, keys, remedy):
    (tmp_path / "own.py").write_text(OWN_ROPE)
    keys = [*keys.format(tmp_path).split(), "train.global_batch=1"]
    config = from_import(data, imported, tmp_path / "run", *keys)
    expected, log = loss_of(imported[0], config), trained(config)
    if remedy is None:
        assert "Warning" not in log
        return
    now, before = map(float, re.search(r"the loss is (\S+), and was (\S+)\. ", log).groups())
    assert before == pytest.approx(expected, abs=1e-3)
    assert now == pytest.approx(read_metrics(config.run_dir)[0]["loss"], abs=1e-3)
    assert remedy in log


def test_a_retrofit_protects_the_first_keys_and_takes_the_penalty(data, imported, tmp_path):
    keys = ["model.encoding=rope+qdecay", "train.only_gates=true", "model.trained_length=512"]
    keys += ["train.steps=4", "train.global_batch=1", "validation.sequences=1", *PENALTY]
    keys += ["train.reach_penalty=100", "tracking.tensorboard=true"]
    trained(from_import(data, imported, tmp_path / "run", *keys, "train.stop_after=1"))
    trained(from_import(data, imported, tmp_path / "run", *keys))
    rows = read_metrics(tmp_path / "run")
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 4]
    rates = [name for name in rows[1] if name.endswith("/rate")]
    assert rates and all(rows[-1][name] > 2 * rows[1][name] for name in rates)
    (events,) = (tmp_path / "run/tensorboard").glob("*/progress.json")
    points = EventAccumulator(str(events.parent)).Reload().Scalars("validation_loss")
    assert [x.step for x in points] == [0, 4]

    export(tmp_path / "run", tmp_path / "out")
    import_model(str(tmp_path / "out"), tmp_path / "back")
    assert load_model(str(tmp_path / "out"))[0].config.protected == 4

    def child(parent, *keys):
        keys = [f"init_from={tmp_path / parent}", *keys]
        return small_config(data, tmp_path / "child", *keys, sized=False)

    assert [preflight(child(x)).architecture.protected for x in ("run", "back")] == [4, 4]
    assert starts_a_retrofit(preflight(child("run", "model.decay.protected=0")))
    assert not starts_a_retrofit(preflight(child("run")))
    with pytest.raises(UserError, match=r"model\.decay\.protected was 4 and is 1"):
        preflight(from_import(data, imported, tmp_path / "run", *keys, "model.decay.protected=1"))


@pytest.mark.parametrize(
    ("keys", "protected"),
    [
        ("model.encoding=rope+fox", 4),
        ("model.encoding=rope+gape model.gape.span=64", 4),
        (f"model.encoding={USER_ENCODING}", 4),
        ("model.encoding=rope+fox model.decay.protected=0", 0),
        ("model.local_mixing=conv model.decay.protected=4", 0),
    ],
)
def test_any_added_decay_protects_by_default(data, imported, tmp_path, keys, protected):
    spec = preflight(from_import(data, imported, tmp_path, *keys.split()))
    assert spec.architecture.protected == protected


@pytest.mark.parametrize("mixing", ["kv_shift", "conv"])
def test_added_mixing_starts_as_the_identity_learns_and_stays(data, imported, tmp_path, mixing):
    keys = [f"model.local_mixing={mixing}", "train.only_gates=true", "train.global_batch=1"]
    config = from_import(data, imported, tmp_path / "run", *keys)
    assert "Warning" not in trained(config)
    (row,) = read_metrics(config.run_dir)
    assert row["loss"] == pytest.approx(loss_of(imported[0], config), abs=1e-5)
    checkpoint = latest_checkpoint(config.run_dir)
    added = [name for name in checkpoint.names() if ".local_mixing." in name]
    assert added and all(checkpoint.read(name).any() for name in added)
    model = load_model(str(config.run_dir))[0].cpu()
    found = model(torch.tensor([PROMPTS[0]])).logits[0]
    assert_close(found, formulas.forward(model, PROMPTS[0]).logits)

    def child(*keys):
        keys = [f"init_from={config.run_dir}", *keys]
        return preflight(small_config(data, tmp_path / "child", *keys, sized=False))

    assert child().architecture.local_mixing_options == {"identity": True}
    with pytest.raises(UserError, match="identity was True and is False"):
        child("model.local_mixing_options.identity=false")
    with pytest.raises(UserError, match=f"model.local_mixing was {mixing} and is none"):
        child("model.local_mixing=none")


def test_a_scale_never_blocks_a_resume_and_a_ring_applies_it_as_the_export_does(data, tmp_path):
    """A checkpoint's probe is longer than these sequences, and the export is checked against it."""
    keys = [f"model.encoding={USER_ENCODING}", "model.layer_encodings=[Wobble,rope+qdecay]"]
    keys += ["train.seq_len=16", "parallel.context=2", f"model.local_mixing={USER_MIXING}"]
    trained(small_config(data, tmp_path / "plain", *keys, "model.length_scale=none"))
    trained(
        small_config(data, tmp_path / "run", *keys, "model.length_scale=none", "train.stop_after=1")
    )
    log = trained(small_config(data, tmp_path / "run", *keys, "model.length_scale=reach"))
    assert "model.length_scale was none and is now reach" in log
    assert_same_curve(read_metrics(tmp_path / "run"), read_metrics(tmp_path / "plain"), limit=0)
    scaled, plain = (latest_checkpoint(tmp_path / x).probe().logits for x in ("run", "plain"))
    assert torch.equal(scaled[:16], plain[:16])
    assert (scaled - plain).abs().max() > 1e-2
    assert export(tmp_path / "run", tmp_path / "out").comparison.error < 1e-5

    export(tmp_path / "plain", tmp_path / "later", rescaling=Rescaling("reach"))
    export(tmp_path / "plain", tmp_path / "unscaled")
    tokens = torch.tensor([PROMPTS[0]])
    expected = load_model(str(tmp_path / "out"), True)[0].cpu()(tokens).logits
    for name, rescaling in (("later", None), ("unscaled", Rescaling("reach"))):
        model = load_model(str(tmp_path / name), True, rescaling=rescaling)[0].cpu()
        assert torch.equal(model(tokens).logits, expected)
    finished = small_config(data, tmp_path / "plain", *keys, "model.length_scale=reach")
    assert "is finished and keeps its length scale (none)" in trained(finished)


@pytest.mark.parametrize("name", ["source", "in"])
def test_a_stock_model_takes_a_scale_once_its_length_is_given(imported, name):
    path = str(imported[1] / name)
    with pytest.raises(UserError, match="give that as --trained-length"):
        load_model(path, rescaling=Rescaling("length"))
    with pytest.raises(UserError, match="no effect without a --length-scale"):
        load_model(path, rescaling=Rescaling(None, 8))
    model = load_model(path, rescaling=Rescaling("length", 8))[0].cpu()
    expected = build("llama", length_scale="length", trained_length=8)
    found = model(torch.tensor([PROMPTS[0]])).logits[0]
    assert_close(found, formulas.forward(expected, PROMPTS[0]).logits)


@pytest.mark.parametrize("window", [16, 128])
def test_a_window_survives_a_scale_even_if_it_covers_the_context(tmp_path, window):
    source, tokens = saved(tmp_path, "mistral", sliding_window=window), torch.arange(200)[None]
    model = load_model(str(tmp_path), rescaling=Rescaling("reach", 128))[0].cpu()
    assert_close(model(tokens).logits, source(tokens).logits)


def test_under_auto_plain_rope_is_scored_with_the_scale_and_exports_as_stock(data, tmp_path):
    trained(small_config(data, tmp_path / "run", "model.encoding=rope", "train.seq_len=16"))
    assert "auto_map" not in export(tmp_path / "run", tmp_path / "out").config

    def score(name, *flags):
        line = ["eval", f"{tmp_path}/run", "--task=facts:likelihood", "--lengths=64", "--samples=1"]
        assert main([*line, f"--out={tmp_path / name}", *flags]) == 0
        return next(read_rows(tmp_path / name / "samples.jsonl"))["log_probability"]

    assert score("a") == score("b", "--length-scale=reach") != score("c", "--length-scale=none")


def test_a_finished_run_says_that_it_keeps_its_scale(data, unbroken, capsys):
    keys = [*SMALL, *KEYS, f"data.path={data}", f"run_dir={unbroken}"]
    assert main(["train", "tiny", *keys, "tracking.uri=off", "model.length_scale=length"]) == 0
    assert "keeps its length scale (reach)" in "".join(capsys.readouterr())


def test_a_run_from_an_import_needs_its_length_too(data, imported, tmp_path):
    with pytest.raises(UserError, match=r"give it as model\.trained_length"):
        preflight(from_import(data, imported, tmp_path, "model.length_scale=reach"))
    keys = ["model.length_scale=reach", "model.trained_length=512"]
    assert (
        preflight(from_import(data, imported, tmp_path, *keys)).architecture.trained_length == 512
    )


def test_the_commands_take_a_scale_and_its_results_stay_apart(imported, tmp_path, capsys):
    source, scale = str(imported[1] / "in"), ["--length-scale=length", "--trained-length=8"]
    line = ["eval", source, "--task=facts:likelihood", "--lengths=64", "--samples=2"]
    assert main([*line, f"--out={tmp_path}/a"]) == main([*line, f"--out={tmp_path}/b", *scale]) == 0
    plain, scaled = (next(read_rows(tmp_path / x / "samples.jsonl")) for x in "ab")
    assert abs(plain["log_probability"] - scaled["log_probability"]) > 0.01
    assert next(read_rows(tmp_path / "b" / "results.jsonl"))["length_scale"] == "length"
    assert main([*line, f"--out={tmp_path}/a", *scale]) == 2
    assert "with another length_scale" in capsys.readouterr().err

    assert main(["export", source, f"--out={tmp_path}/out", *scale]) == 0
    texts = []
    for words in ([source], [source, *scale], [f"{tmp_path}/out"]):
        capsys.readouterr()
        assert main(["generate", *words, "--prompt=a ring of keys", "--json"]) == 0
        texts.append(json.loads(capsys.readouterr().out)["token_ids"])
    assert texts[0] != texts[1] == texts[2]
