import copy

import pytest
import torch

from pretrain.decoding import prefill
from pretrain.decoding.memory import memory_guard
from pretrain.decoding.prefill import chunked_logits
from pretrain.errors import UserError
from tests.pretrain.decoding.tiny import PROMPTS, assert_close, build, padded

LONGROPE = {"rope_type": "longrope", "factor": 2.0, "original_max_position_embeddings": 16}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
SHORT = {"max_position_embeddings": 16}
MODELS = {
    "llama": ("llama", {}),
    "window": ("mistral", {"sliding_window": 8}),
    "capped logits": ("gemma2", {"sliding_window": 8, "attn_implementation": "eager"}),
    "dynamic": ("llama", SHORT | {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}),
    "longrope": ("llama", SHORT | {"rope_scaling": LONGROPE}),
    "table of angles": ("gptj", {"rotary_dim": 4}),
    "table of positions": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "gape": ("rope+gape", {"length_scale": "reach", "trained_length": 12}),
    "fox": ("fox+qdecay", {"layer_windows": [8, 0], "local_mixing": "conv", "sinks": True}),
}


def tiny(name):
    kind, changes = copy.deepcopy(MODELS[name])
    return build(kind, **changes)


def watch_calls(model):
    """A list that gets the number of tokens in each row of each call of the embedding."""
    calls = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: calls.append(x[0].shape[1]))
    return calls


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 5 * len(PROMPTS))
    monkeypatch.setattr(prefill, "CHUNK_LOGITS", 2 * len(PROMPTS) * 257)


@pytest.mark.parametrize("last", [None, 9])
@pytest.mark.parametrize("name", MODELS)
def test_chunks_give_the_logits_of_one_call(name, last, small_chunks):
    model, (ids, mask) = tiny(name), padded(PROMPTS).values()
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    whole = tiny(name)(input_ids=ids, attention_mask=mask, position_ids=positions).logits
    calls = watch_calls(model)
    parts = list(chunked_logits(model, ids, mask, last))
    real = mask.bool()[:, -(last or 0) :]
    assert_close(torch.cat(parts, 1)[real], whole[:, -(last or 0) :][real])
    assert calls == [5] * 6 + [3]
    assert max(part.shape[1] for part in parts) == 2


def test_a_recurrent_model_is_called_once(small_chunks):
    model, ids = build("mamba"), torch.tensor(PROMPTS[:1])
    whole, calls = model(ids).logits, watch_calls(model)
    assert_close(torch.cat(list(chunked_logits(model, ids)), 1), whole)
    assert calls == [33]


def fail_on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 12.90 GiB. GPU 0 has")


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: torch.empty(2**58), r"this machine .* \(it needed 1,073,741,824.00 GiB more\);"),
        (lambda: bytearray(2**60), "this machine ran out of memory while testing; ask for less"),
        (fail_on_a_gpu, r"the GPU ran out of memory while testing \(it needed 12.90 GiB more\);"),
    ],
)
def test_running_out_of_memory_is_one_message(fail, message):
    with pytest.raises(UserError, match=message), memory_guard("testing", "ask for less"):
        fail()


def test_other_errors_pass_the_guard():
    with pytest.raises(RuntimeError, match="size"), memory_guard("testing", "ask for less"):
        torch.ones(2) + torch.ones(3)
