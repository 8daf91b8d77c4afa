"""What version 1's fixture has no case of: its architectures must equal those of their configs."""

import dataclasses

import pytest

from pretrain.checkpoint.upgrading import upgraded_manifest
from pretrain.model.architecture import Architecture
from pretrain.model.from_config import architecture_from
from pretrain.runs.loading import load_config
from tests.pretrain.small_runs import USER_ENCODING

VERSION_1 = """vocab_size layers width heads kv_heads head_size mlp_width qk_norm tie_embeddings
norm_eps encoding encoding_options seed qkv_bias"""


@pytest.mark.parametrize("encoding", ["rope+gape", USER_ENCODING])
@pytest.mark.parametrize(("first", "trained"), [(64, 256), (512, 512), (None, None)])
def test_an_architecture_gains_what_its_config_now_gives(encoding, first, trained):
    keys = [f"model.encoding={encoding}", "model.rope.base=500", "model.length_scale=none"]
    config = load_config("tiny", keys)
    stored = dataclasses.asdict(expected := architecture_from(config, 257))
    stored["encoding_options"].get("gape", {}).pop("gain", None)
    manifest = {"format_version": 1, "settings": config.record(), "first_seq_len": first}
    manifest["architecture"] = {name: stored[name] for name in VERSION_1.split()}
    found = Architecture(**upgraded_manifest(manifest, encoding == USER_ENCODING)["architecture"])
    assert found == dataclasses.replace(expected, trained_length=trained)
