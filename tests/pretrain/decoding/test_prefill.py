import copy

import pytest
import torch
import transformers

from pretrain.decoding import continuation_logits, decoder_named, prefill
from pretrain.decoding.memory import memory_guard
from pretrain.decoding.prefill import chunked_logits
from pretrain.errors import UserError
from tests.pretrain.decoding.tiny import PROMPTS, assert_close, build, byte_tokenizer, padded, steps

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
WHOLE = ["llama", "mamba"]
if transformers.__version__ < "5":  # these take no logits_to_keep there, and Mamba does not import
    del MODELS["table of angles"], MODELS["table of positions"]
    WHOLE = ["llama", "opt"]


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
    monkeypatch.setattr("pretrain.decoding.pcd.LONG_PROMPT", 2)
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


@pytest.mark.parametrize(
    ("name", "decoder"),
    [
        *((name, "pcd") for name in MODELS if name != "table of positions"),
        *((name, x) for name in ("llama", "fox") for x in ("greedy", "beam", "dola-high")),
    ],
)
def test_a_decoder_chooses_as_it_does_from_one_call(name, decoder, request):
    decoder, tails = decoder_named(decoder), [[5], [9, 8, 7, 6, 5, 4, 3], [1, 2]]

    def results(model):
        tokens, logits = steps(decoder, model, PROMPTS)
        scored = continuation_logits(model, byte_tokenizer(), PROMPTS, tails, decoder=decoder)
        return tokens, torch.cat([logits.flatten(0, 1), *(torch.cat(x) for x in scored)])

    expected, model = results(tiny(name)), tiny(name)
    request.getfixturevalue("small_chunks")
    decoder.logits(model, input_ids=torch.tensor([[1]]))  # PCD first tries the model out
    calls = watch_calls(model)
    tokens, logits = results(model)
    assert tokens == expected[0]
    assert_close(logits, expected[1])
    assert max(calls) == 5


@pytest.mark.parametrize("kind", ["llama", "rope+gape"])
@pytest.mark.parametrize("decoder", ["ms-poe:first_layer=0", "rerank:segment=4"])
def test_what_needs_one_call_still_runs_its_mlps_in_chunks(kind, decoder, request):
    model, widths = build(kind), []
    arguments = model, byte_tokenizer(), PROMPTS[:1], [[1, 2]]
    (expected,) = continuation_logits(*arguments, decoder=decoder_named(decoder))
    request.getfixturevalue("small_chunks")
    up_proj = model.model.layers[0].mlp.up_proj
    up_proj.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    (found,) = continuation_logits(*arguments, decoder=decoder_named(decoder))
    assert_close(found.contrasted, expected.contrasted)
    assert max(widths) <= 16  # Ms-PoE first tries a stock model out


@pytest.mark.parametrize("name", ["llama", "window"])
def test_sdpa_gets_no_mask_that_grows_with_the_cache(name, small_chunks, monkeypatch):
    model, ids, keys = tiny(name), torch.tensor([PROMPTS[0] * 2]), [0]
    whole, sdpa = model(ids).logits, torch.nn.functional.scaled_dot_product_attention

    def watched(*args, attn_mask=None, **options):
        keys.append(0 if attn_mask is None else attn_mask.shape[-1])
        return sdpa(*args, attn_mask=attn_mask, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    assert_close(torch.cat(list(chunked_logits(model, ids)), 1), whole)
    assert max(keys) == {"llama": 0, "window": 7 + 15}[name]


@pytest.mark.parametrize("kind", WHOLE)
def test_a_model_whose_cache_would_change_it_is_called_once(kind, small_chunks):
    model, ids = build(kind, sliding_window=8), torch.tensor(PROMPTS[:1])
    whole, calls = model(ids).logits, watch_calls(model)
    assert_close(torch.cat(list(chunked_logits(model, ids, last=9)), 1), whole[:, -9:])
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
