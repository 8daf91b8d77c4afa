"""`pretrain doctor` on sound encodings, and on one for each way to break the rules."""

import pytest

from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.doctor.checks import examine
from pretrain.errors import UserError
from pretrain.runs.loading import load_config
from pretrain.training.notices import without_effect
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import USER_ENCODING, USER_MIXING, small_config
from tests.test_docs import example

pytestmark = pytest.mark.quick

TEMPLATE = """
import random
from pathlib import Path

import torch

from pretrain.model.encoding import Encoded, Encoding


class Mine(Encoding):
    def __init__(self, site):
        super().__init__(site)
        self.weight = torch.nn.Parameter(torch.zeros(site.heads, site.width))
        self.seen = 0
        self.register_buffer("steps", torch.ones(()))

    def forward(self, x, q, k, positions):
        gates = self.weight @ x.mT
        z, ones = gates[:, self.site.own_heads], torch.ones(q.shape[:3])
        rate = {rate}
        self.seen += x.shape[1]
        return Encoded(q, k, rate=rate)
"""
ALL = {"causality", "context parallelism", "tensor parallelism", "caching", "export"}
BY_TOKEN = {"context parallelism", "caching"}


def failures(encoding):
    found = list(examine(load_config("tiny", [f"model.encoding={encoding}"]), "encoding"))
    assert {finding.text.partition(":")[0] for finding in found} == ALL, found
    assert all(finding.remedy for finding in found if finding.level != "ok")
    return {finding.text.partition(":")[0] for finding in found if finding.level != "ok"}


@pytest.mark.parametrize("encoding", [*BUILTIN_ENCODINGS, pytest.param(USER_ENCODING, id="user")])
def test_a_sound_encoding_passes(encoding):
    assert not failures(encoding)


@pytest.mark.parametrize(
    ("mixing", "broken"),
    [
        ("kv_shift", set()),
        ("conv", set()),
        pytest.param(USER_MIXING, set(), id="user"),
        ("{}/shift.py:KeyShift", set()),
        ("{}/rolled.py:KeyShift", {"causality", *BY_TOKEN}),
    ],
)
def test_local_mixing_is_held_to_the_same_rules(tmp_path, mixing, broken):
    manuals = example("encodings.md", "python")
    (tmp_path / "shift.py").write_text(manuals)
    (tmp_path / "rolled.py").write_text(manuals.replace("k.back(1)", "k.now.roll(1, 2)"))
    config = load_config("tiny", [f"model.local_mixing={mixing.format(tmp_path)}"])
    levels = {x.text.partition(":")[0]: x.level for x in examine(config, "encoding")}
    assert {name for name in ALL if levels[f"local mixing, {name}"] != "ok"} == broken


def test_the_manuals_encoding_passes(tmp_path):
    (tmp_path / "slopes.py").write_text(example("architecture.md", "python"))
    assert not failures(f"{tmp_path}/slopes.py:LearnedSlopes")


@pytest.mark.parametrize(
    ("rate", "broken"),
    [
        ("z.exp()", set()),
        ("z.softmax(-1)", {"causality", *BY_TOKEN}),
        ("(z - z.mean(0)).exp()", {"causality"}),
        ("z.cumsum(-1).sigmoid()", BY_TOKEN),
        ("ones * torch.arange(x.shape[1])", BY_TOKEN),
        ("ones * (1 + positions.amax(1))[:, None, None]", {"causality", *BY_TOKEN}),
        ("gates[:, : q.shape[1]].exp()", {"tensor parallelism"}),
        ("z.softmax(1)", {"tensor parallelism"}),
        ("ones * len(Path(__file__).with_name('table').read_text())", {"export"}),
        ("ones * self.steps.add_(int(self.training))", {"export"}),
    ],
)
def test_each_fault_is_named(tmp_path, rate, broken):
    (tmp_path / "table").write_text("x")
    (tmp_path / "mine.py").write_text(TEMPLATE.format(rate=rate))
    assert failures(f"{tmp_path}/mine.py:Mine") == broken


@pytest.mark.parametrize("rate", ["ones * self.seen", "ones * random.random()"])
def test_state_and_chance_do_not_survive_caching(tmp_path, rate):
    (tmp_path / "mine.py").write_text(TEMPLATE.format(rate=rate))
    assert "caching" in failures(f"{tmp_path}/mine.py:Mine")


@pytest.mark.parametrize(
    ("rate", "is_exportable"),
    [
        ("z.softmax(1)", True),  # only tensor parallelism would suffer
        ("z.cumsum(-1).sigmoid()", False),
        ("ones * len(Path(__file__).with_name('table').read_text())", False),
    ],
)
def test_training_says_at_once_what_can_never_be_exported(data, tmp_path, rate, is_exportable):
    (tmp_path / "table").write_text("x")
    (tmp_path / "mine.py").write_text(TEMPLATE.format(rate=rate))
    keys = (data, tmp_path / "run", f"model.encoding={tmp_path}/mine.py:Mine")
    notices = "".join(without_effect(preflight(small_config(*keys))))
    assert ("can never be exported" not in notices) == is_exportable
    if not is_exportable:
        with pytest.raises(UserError, match=r"never be exported.*remove evaluation\.every"):
            preflight(small_config(*keys, "evaluation.every=1"))
