"""Whole numbers as people type them, and the limits on sizes."""

import random
import re

import pytest

from pretrain.cli.main import main
from pretrain.config import Config
from pretrain.config.files import parse_config
from pretrain.config.parsing import Setting, fill, section_keys
from pretrain.errors import UserError

LLAMA_405B = (
    *("model.layers=126", "model.width=16384", "model.heads=128", "model.kv_heads=8"),
    "model.mlp_width=53248",
)


def test_k_is_1024_tokens_and_1000_steps_in_files_and_overrides(tmp_path):
    text = "train:\n  seq_len: 64K\n  steps: 1e3\nmodel:\n  layer_windows: [0.5k, 0]\n"
    (tmp_path / "my.yaml").write_text(text)
    keys = ["checkpoint.every=2.5k", "checkpoint.milestone_every=1m", "data.min_length=1m"]
    config = parse_config(tmp_path / "my.yaml", keys)
    assert (config.train.seq_len, config.train.steps) == (65_536, 1000)
    assert (config.checkpoint.every, config.checkpoint.milestone_every) == (2500, 10**6)
    assert (config.model.layer_windows, config.data.min_length) == ([512, 0], 1 << 20)


def test_every_spelling_gives_the_exact_number_or_is_refused():
    generator = random.Random(0)
    for _ in range(300):
        digits, places = generator.randrange(1, 10**18), generator.randrange(1, 6)
        digits = digits // 10 ** generator.randrange(18) + 1
        whole, part = divmod(digits, 10**places)
        suffix, factor = generator.choice(
            [("e0", 1), ("E+4", 10**4), ("e9", 10**9), ("k", 1024), (" M", 1024**2)]
        )
        settings = {"data": {"min_length": f"{whole:_}.{part:0{places}}{suffix}"}}
        expected, rest = divmod(digits * factor, 10**places)
        if rest:
            with pytest.raises(ValueError, match="should be a whole number"):
                Config.model_validate(settings)
        else:
            assert Config.model_validate(settings).data.min_length == expected


def test_every_whole_number_takes_an_exponent():
    keys = [key for key, field in section_keys(Config) if re.search(r"\bint\b", str(field))]
    for key in (x for x in keys if not x.startswith(("evaluation.", "parallel.zero"))):
        value = ["1.5e0"] if key == "model.layer_windows" else "1.5e0"
        settings = {"data.sources.NAME.path": Setting("x", ""), key: Setting(value, "")}
        with pytest.raises(UserError, match="should be a whole number"):
            fill(Config, settings, "")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("model.width=4k", "model.width is '4k', but could mean 4000 or 4096"),
        ("train.global_batch=4m", "in sequences and not in tokens"),
        ("train.seq_len=4.1k", "should be a whole number (k is 1,024 here)"),
        ("train.steps=1e999", "train.steps is '1e999', but should be less than"),
        ("train.seq_len=64kb", "should be a valid integer"),
        ("model.layers=1000000000", "line: model.layers is 1,000,000,000, and the limit is 16,384"),
        ("model.width=1000000", "model.width is 1,000,000"),
        ("model.head_size=1e6", "model.head_size is"),
        ("model.mlp_width=1e9", "model.mlp_width is"),
        ("model.layers=1e4 model.width=1e5", "the number of parameters in the layers"),
        ("train.seq_len=1e12", "train.seq_len is"),
        ("train.global_batch=4000000", "not tokens. For about 4,000,000 tokens a step, set"),
        ("train.global_batch=131072", "set train.global_batch=512"),
        ("train.global_batch=524288 train.seq_len=4k", "set train.global_batch=128"),
        ("parallel.data=1e4 parallel.context=1e4", "pipeline is 100,000,000"),
    ],
)
def test_a_slip_is_refused_by_name(keys, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse_config("tiny", keys.split())


def test_evaluations_and_skips_take_the_same_sizes():
    keys = ["evaluation.every=1k", "evaluation.lengths=[0.5k,1e3]", "data.skip_batches=[1k-1.5k]"]
    config = parse_config("tiny", keys)
    assert (config.evaluation.every, config.evaluation.lengths) == (1000, [512, 1000])
    assert [n for n in (999, 1000, 1500, 1501) if config.data.skips(n)] == [1000, 1500]


@pytest.mark.parametrize("command", ["train", "plan", "doctor", "submit", "sweep"])
def test_every_command_holds_to_the_limits(command, capsys):
    assert main([command, "tiny", "model.layers=1e9"]) == 2
    assert "model.layers is 1,000,000,000" in capsys.readouterr().err


def test_the_largest_real_runs_and_any_stored_config_pass():
    for batch, length in [(1024, "16m"), (25_600, "4k"), (800_000, 128)]:
        keys = [f"train.global_batch={batch}", f"train.seq_len={length}", "parallel.data=64"]
        parse_config("8b", [*LLAMA_405B, *keys])
    Config.model_validate({"train": {"seq_len": 1 << 40}})


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("model.width=65536 model.layers=64", "the weights"),
        ("parallel.data=1e5 train.global_batch=1e5", "the ranks"),
        ("train.global_batch=65536 train.micro_batch=65536 train.seq_len=32k", "the activations"),
    ],
)
def test_train_refuses_what_surely_cannot_fit(keys, cause, data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    monkeypatch.setattr("pretrain.training.train.start_ranks", None)  # they would exhaust memory
    line = ["train", "tiny", f"data.path={data}", f"run_dir={tmp_path / 'run'}", *keys.split()]
    assert main(line) == 2
    assert f"most of it for {cause}" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
