import re

import pytest

from data_prep.errors import DataError
from pretrain.errors import UserError
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import USER_ENCODING, small_config

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.lr", "write KEY=VALUE"),
        ("model.layer=3", "the nearest valid key is model.layers"),
        ("parallel.zero=0", "parallel.zero is '0'"),
        ("parallel.tensor=4", "model.kv_heads (2) must be a multiple of parallel.tensor (4)"),
        (
            "parallel.context=3",
            "train.seq_len (160) must be a multiple of 2 × parallel.context (6)",
        ),
        (
            "parallel.context=4 parallel.context_method=all_to_all",
            "parallel.tensor × context (4); use all_gather or ring",
        ),
        ("parallel.data=3", "train.global_batch (4) must be a multiple of parallel.data (3)"),
        ("parallel.pipeline=3", "model.layers (2) must be a multiple of parallel.pipeline (3)"),
        ("parallel.pipeline=2 parallel.zero=2", "use parallel.zero=1"),
        ("model.encoding=rope train.only_gates=true", "rope has no parameters"),
        ("data.sources.web.path=/a", "data.path is for a single source"),
        ("data.skip_batches=[9-3]", "a range of them such as 120-125"),
        ("init_from=/no/such/run", "/no/such/run has no checkpoint"),
        ("tracking.uri=host:5000", "the tracking URI is not of the form"),
        ("train.micro_batch=3", "train.micro_batch × parallel.data (3)"),
        ("model.encoding=alibi+decay", "the nearest is alibi+qdecay"),
        ("model.layer_encodings=[rope,nope,nope]", "has 3 entries, and model.layers (2) is not"),
        ("model.layer_windows=[8,8,0,0]", "model.layer_windows has 4 entries"),
        ("model.layer_windows=[8,-1]", "model.layer_windows is '-1', but should be greater than"),
        ("model.layer_encodings=[rope,nop]", "model.layer_encodings: unknown encoding 'nop'"),
        (f"model.encoding={USER_ENCODING} model.layer_encodings=rope", "has no place for Wobble"),
        ("model.encoding=alibi model.layer_encodings=[rope,nope]", "has no effect beside"),
        ("model.encoding=rope+qdecay model.decay.gain=5", "needs a model.decay.strength"),
        ("model.trained_length=64", "model.trained_length (64) is below train.seq_len (160)"),
        ("model.encoding=rope model.head_size=7", "even head size"),
        ("model.encoding=missing.py:X", "missing.py is not a Python file"),
        (f"model.encoding={USER_ENCODING}x", "has no class Wobblex"),
        (f"model.encoding={USER_ENCODING.removesuffix('Wobble')}", "name a class after the colon"),
        (f"model.encoding={USER_ENCODING} model.encoding_options.strenght=1", "'strenght'"),
        ("model.encoding_options.x=1", "for your own encodings"),
        ("train.recompute=attention", "train.recompute is 'attention', but should be true, false"),
        ("train.compile=layer", "should be true, false or layers"),
        ("train.compile=layers parallel.zero=3", "use train.compile=true, or parallel.zero=2"),
        ("attention.backend=flash", "has no decay"),
        ("attention.backend=reference parallel.context=2", "has no ring"),
        ("data.path=~nobody-of-this-name/x", "~nobody-of-this-name/x"),
        ("data.path=", "data.path is not set"),
        ("data.path=/no/such/folder", "/no/such/folder"),
        (f"run_dir={__file__}/run", "is not a folder"),
    ],
)
def test_a_bad_job_is_refused_before_anything_is_written(data, tmp_path, overrides, message):
    with pytest.raises((UserError, DataError), match=re.escape(message)):
        preflight(small_config(data, tmp_path / "run", *re.split(r" (?=[\w.]+=)", overrides)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return Encoded(q, k, rate=q.sum(-1))", "rate must not be negative"),
        ("return Encoded(q, k, tick=q.sum(-1).abs())", "no effect without a rate"),
        ("return Encoded(q, k, rate=x.abs().sum(-1))", "rate must be [batch, heads, m]"),
        ("return 1 / 0", "mine.py:4: ZeroDivisionError"),
        ("import pretrain.config", "mine.py:4: an exported model could not run this import"),
    ],
)
def test_a_broken_encoding_is_refused(data, tmp_path, body, message):
    (tmp_path / "mine.py").write_text(
        "from pretrain.model.encoding import Encoded, Encoding\nclass Mine(Encoding):\n"
        f"    def forward(self, x, q, k, positions):\n        {body}\n"
    )
    with pytest.raises(UserError, match=re.escape(message)):
        preflight(small_config(data, tmp_path, f"model.encoding={tmp_path}/mine.py:Mine"))


@pytest.mark.parametrize(
    ("body", "breaks", "bears"),
    [
        ("Encoded(q, k + k.roll(1, 2) * (positions > 0)[:, None, :, None])", "context", "tensor"),
        ("Encoded(q / q.norm(dim=(1, 3), keepdim=True), k)", "tensor", "context"),
    ],
)
def test_an_encoding_is_refused_only_in_the_layouts_that_it_breaks(
    data, tmp_path, body, breaks, bears
):
    (tmp_path / "mine.py").write_text(
        "from pretrain.model.encoding import Encoded, Encoding\nclass Mine(Encoding):\n"
        f"    def forward(self, x, q, k, positions):\n        return {body}\n"
    )
    key = f"model.encoding={tmp_path}/mine.py:Mine"
    preflight(small_config(data, tmp_path / "run", key, f"parallel.{bears}=2"))
    with pytest.raises(UserError, match=f"would train wrongly under parallel.{breaks}=2"):
        preflight(small_config(data, tmp_path / "run", key, f"parallel.{breaks}=2"))


def test_a_users_own_files_are_not_overwritten(data, tmp_path):
    (tmp_path / "config.yaml").write_text("# mine")
    with pytest.raises(UserError, match=r"would overwrite .*config\.yaml"):
        preflight(small_config(data, tmp_path))
