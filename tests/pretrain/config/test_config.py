import re

import pytest
import yaml

from pretrain.config.files import shipped
from pretrain.errors import UserError
from pretrain.runs.loading import load_config

pytestmark = pytest.mark.quick


def load(tmp_path, text, *overrides, encoding="utf-8"):
    (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "my.yaml", overrides)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_keys_type_decides_what_its_text_means(tmp_path, encoding):
    lines = ["extends: tiny", "run_dir: 2024", "train:", "  lr: 3e-4", "  seq_len: 65_536"]
    text = "\r\n".join([*lines, "tracking.experiment: no"])
    config = load(tmp_path, text, "train.steps=7", "model.qk_norm=false", encoding=encoding)
    assert (config.train.lr, config.train.seq_len, config.train.steps) == (3e-4, 65536, 7)
    assert (config.run_dir.name, config.tracking.experiment) == ("2024", "no")
    assert (config.model.kv_heads, config.model.qk_norm) == (2, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train:\n  steps: 1\n  seq_length: 8\n",
            "my.yaml:3: unknown key train.seq_length; the nearest valid key is train.seq_len",
        ),
        ("lr: 0.1\n", "my.yaml:1: unknown key lr; the nearest valid key is train.lr"),
        ("trian:\n  lr: 0.1\n", "my.yaml:1: unknown key trian; the nearest valid key is train"),
        ("train:\n  lr: 0.1\n  lr: 0.2\n", "my.yaml:3: train.lr is already set on line 2"),
        ("train:\n  lr: 0.1\ntrain.lr: 0.2\n", "my.yaml:3: train.lr is already set on line 2"),
        ("train:\n  lr: fast\n", "my.yaml:2: train.lr is 'fast', but should be a valid number"),
        ("train:\n  lr: nan\n", "my.yaml:2: train.lr is 'nan', but should be a finite number"),
        ("train:\n  dtype: fp16\n", "should be 'auto', 'float32' or 'bfloat16'"),
        ("train:\n  lr: [1, 2]\n", "my.yaml:2: train.lr takes one value"),
        ("train:\n\tlr: 1\n", "indent with spaces"),
        ("train: 3\n", "my.yaml:1: train must hold `key: value` lines"),
        ("model:\n  heads: 3\n", "model.width (128) is not a multiple of model.heads (3)"),
        ("extends: my.yaml\n", "extends itself"),
        ("extends: huge\n", "my.yaml:1: huge is neither a file nor a preset"),
        ("#" * 2**21, "over 1 MiB"),
    ],
    ids=lambda value: value[:30],
)  # fmt: skip
def test_a_bad_file_is_named_with_its_line(tmp_path, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load(tmp_path, text)


@pytest.mark.parametrize("preset", shipped())
def test_a_recorded_config_reads_back_without_its_secrets(tmp_path, preset):
    config = load_config(
        preset, ["model.encoding=rope+gape", "tracking.uri=https://me:secret@host"]
    )
    text = yaml.safe_dump(config.record())
    assert "me:secret" not in text
    assert load(tmp_path, text).record() == config.record()
