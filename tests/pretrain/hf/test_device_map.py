"""Layers on the CPU and on the disk, against the same model held whole in memory."""

import gc
import json
import tempfile

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

from pretrain.decoding import continuation_logits, decoder_named, generate_all, prefill
from pretrain.decoding.by_name import DECODERS
from pretrain.errors import UserError
from pretrain.hf.exporting.bundle import write_sources
from pretrain.hf.exporting.config import own_config
from pretrain.hf.loading import load_model
from pretrain.hf.rescaling import Rescaling
from tests.pretrain.decoding.tiny import PROMPTS, assert_close, build, byte_tokenizer, padded

PARTS = {"sinks": True, "output_gate": True, "local_mixing": "conv", "layer_windows": [9, 0]}
MODELS = {
    "stock": ("llama", {"tie_word_embeddings": True}),
    "rescaled": ("llama", {}),
    "rotating": ("rope+gape", PARTS | {"length_scale": "reach", "trained_length": 6}),
    "decaying": ("fox+qdecay", PARTS | {"cutoff": 4, "trained_length": 6}),
}
OPTIONS = {"rerank": ":segment=4,rounds=1", "rephrase": ":tokens=1", "beam": ":beams=2"}
SOME = "cpu=140kB"  # of the weights in memory
NONE = SOME if transformers.__version__ < "5" else "cpu=0kB"  # version 4 must have some
OWN = """
import torch
from pretrain.model.encoding import Encoded, Encoding

class Own(Encoding):
    def __init__(self, site):
        super().__init__(site)
        self.gate = torch.nn.Linear(site.width, site.heads)
        self.register_buffer("slopes", torch.arange(site.heads)[:, None] / 8)

    def forward(self, x, q, k, positions):  # it never calls the gate
        return Encoded(q, k, rate=self.slopes * (x @ self.gate.weight.T).mT.sigmoid())
"""


def saved(folder, kind, **changes):
    model = build(kind, num_hidden_layers=4, **changes)
    model.config.save_pretrained(folder)
    weights = {name: x.data for name, x in model.named_parameters()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.filterwarnings("ignore:the context is at most")
@pytest.mark.parametrize(
    ("name", "limit"), [("stock", NONE), ("decaying", NONE), ("rescaled", SOME), ("rotating", SOME)]
)
def test_every_decoder_gives_what_it_does_on_one_device(name, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 48)
    source = saved(tmp_path, MODELS[name][0], **MODELS[name][1])
    rescaling = Rescaling("length", 6) if name == "rescaled" else None
    whole, spread = (load_model(source, rescaling=rescaling, device_map=x) for x in (None, limit))
    assert set(spread[0].hf_device_map.values()) == {"disk", "cpu" if limit == SOME else "disk"}
    for text in sorted(DECODERS.keys() - {"ms-poe" if name == "decaying" else ""}, reverse=True):
        decoder, results = decoder_named(text + OPTIONS.get(text, "")), []
        for model in (whole, spread):
            new = list(generate_all(*model, PROMPTS[:2], decoder=decoder, max_new_tokens=2))
            (logits,) = continuation_logits(*model, PROMPTS[:1], [[1]], decoder=decoder)
            results.append((new, logits.contrasted.cpu()))
        assert results[0][0] == results[1][0], text
        assert_close(results[0][1], results[1][1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("encoding", ["fox+qdecay", "Own"])
def test_an_export_takes_a_device_map_in_plain_transformers(encoding, dtype, tmp_path):
    saved(tmp_path, "fox+qdecay", **PARTS)
    sizes = load_model(str(tmp_path))[0].config.as_architecture()
    config, weights = own_config(sizes, 0), load_file(tmp_path / "model.safetensors")
    if encoding == "Own":
        config |= {"encoding": encoding, "encoding_options": {}}
        weights = {name: x for name, x in weights.items() if ".encoding." not in name}
        for layer in range(4):
            prefix = f"model.layers.{layer}.self_attn.encoding.gate."
            weights |= nn.Linear(32, 4).state_dict(prefix=prefix)
    own = {"encoding": encoding} if encoding == "Own" else {}
    (folder := tmp_path / encoding.replace("+", "_")).mkdir()
    write_sources(folder, own, dict.fromkeys(own, OWN))
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    places = {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)}
    places |= {"model.embed_tokens": "cpu", "model.norm": "disk", "lm_head": "disk"}
    whole, spread = (
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, dtype=dtype, **x)
        for x in ({}, {"device_map": places, "offload_folder": tmp_path / "offloaded"})
    )
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, expected = (x.generate(**padded(PROMPTS), **options).logits for x in (spread, whole))
    assert spread.model.layers[1].mlp.up_proj.weight.is_meta
    assert torch.equal(torch.stack(found), torch.stack(expected))


def test_converted_weights_last_as_long_as_the_model(tmp_path, monkeypatch):
    whole, ids = (
        build("mixtral", num_local_experts=2, num_hidden_layers=4),
        torch.tensor(PROMPTS[:1]),
    )
    whole.save_pretrained(tmp_path)  # with a tensor for each expert, which version 5 joins
    byte_tokenizer().save_pretrained(tmp_path)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    spread = load_model(str(tmp_path), device_map=NONE)[0]
    gc.collect()
    assert_close(spread(ids).logits, whole(ids).logits)
    assert list(scratch.iterdir())
    del spread
    gc.collect()
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("damage", ["is missing", "has another shape"])
def test_a_weight_that_is_left_on_the_disk_is_checked_too(damage, tmp_path):
    source, name = saved(tmp_path, "llama"), "model.layers.3.mlp.up_proj.weight"
    weights = {k: x.clone() for k, x in load_file(tmp_path / "model.safetensors").items()}
    cut = weights.pop(name)[1:]
    save_file(weights | ({name: cut} if "shape" in damage else {}), tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=f"{name} {damage}"):
        load_model(source, device_map=SOME)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "cannot read ''"),
        ("cpu=20", "cannot read 'cpu=20'; give auto, or"),
        ("cpu=1GB,CPU=2GB", "names cpu twice"),
        ("99=1GB", "names GPU 99, and this machine has"),
    ],
)
def test_bad_limits_are_refused_before_anything_is_read(text, message):
    with pytest.raises(UserError, match=message):
        load_model("./absent", device_map=text)
