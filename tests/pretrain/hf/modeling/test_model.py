"""What users expect of a transformers model: caches, compiling, weights and heads."""

import copy

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import DynamicCache, StaticCache

from decay_attention import decoding_step, key_bounds, one_query
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.decoding import PCD
from pretrain.decoding.decoder import Decoder
from pretrain.hf.modeling import modeling_decay
from tests.pretrain.decoding import formulas
from tests.pretrain.decoding.test_pcd import check_steps
from tests.pretrain.decoding.tiny import PROMPTS, assert_close, build, padded

CACHE = (
    "cache"
    if "cache" in transformers.modeling_outputs.CausalLMOutputWithPast.__annotations__
    else "past_key_values"
)
TOKENS = torch.tensor([PROMPTS[0]])


def hybrid(**changes):
    options = {"layer_encodings": ["fox+qdecay", "rope+gape"], "layer_windows": [9, 0]}
    options |= {"sinks": True, "length_scale": "reach", "trained_length": 6}
    options |= {"local_mixing": "conv", "cutoff": 4}
    return build("fox+qdecay", **options | changes)


def new_cache(kind, model):
    if kind == "static":
        return StaticCache(config=model.config, max_cache_len=40)
    return DynamicCache(config=model.config) if kind == "dynamic" else DynamicCache()


def logits_of(model):
    return lambda tokens: formulas.forward(model, tokens).logits


@settings(max_examples=60)
@given(
    names=st.lists(st.sampled_from(list(BUILTIN_ENCODINGS)), min_size=1, max_size=2),
    windows=st.lists(st.sampled_from([0, 1, 2, 5, 12, 99]), max_size=2),
    scale=st.sampled_from(["none", "reach"]),
    kind=st.sampled_from(["static", "dynamic", "bare"]),
    sizes=st.lists(st.sampled_from([1, 1, 2, 7]), min_size=2, max_size=5),
    padding=st.sampled_from([0, 0.4]),
    with_weights=st.booleans(),
    mixing=st.sampled_from(["none", "kv_shift", "conv"]),
    protected=st.sampled_from([0, 3]),
)
@torch.no_grad()
def test_any_cache_in_any_pieces(
    names, windows, scale, kind, sizes, padding, with_weights, mixing, protected
):
    """Padding may lie anywhere, as it does after several turns of a batched chat."""
    lookback = {"none": 0, "kv_shift": 1, "conv": 3}[mixing]
    windows = [x and max(x, lookback + 1) for x in windows]
    options = {"length_scale": scale, "local_mixing": mixing, "protected": protected}
    model = hybrid(layer_encodings=names, layer_windows=windows, **options)
    torch.manual_seed(sum(sizes))
    tokens, real = torch.randint(257, (2, sum(sizes))), torch.rand(2, sum(sizes)) >= padding
    real[:, -1] = True
    expected = [formulas.forward(model, x[mask]) for x, mask in zip(tokens, real, strict=True)]
    cache, end = new_cache(kind, model), 0
    for size in sizes:
        start, end = end, end + size
        options = {CACHE: cache, "output_attentions": with_weights}
        found = model(tokens[:, start:end], real[:, :end].long(), **options)
        for row, (logits, _, attention, _) in enumerate(expected):
            new, seen = real[row, start:end], real[row, :end]
            rows = slice(real[row, :start].sum(), seen.sum())
            assert_close(found.logits[row, new], logits[rows])
            for ours, theirs in zip(found.attentions or (), attention, strict=with_weights):
                assert_close(ours[row, :, new][..., seen], theirs[:, rows, : rows.stop])
                assert not ours[row, :, new][..., ~seen].any()


@settings(max_examples=25)
@given(
    names=st.lists(st.sampled_from(list(BUILTIN_ENCODINGS)), min_size=1, max_size=2),
    windows=st.lists(st.sampled_from([0, 5]), max_size=2),
    kind=st.sampled_from(["static", "dynamic"]),
    last=st.sampled_from([1, 3, 30]),
    padding=st.sampled_from([0, 4]),
)
@torch.no_grad()
def test_a_trimmed_last_layer_gives_the_same_logits(names, windows, kind, last, padding):
    model = hybrid(layer_encodings=names, layer_windows=windows, output_gate=True)
    model.trims_last_layer, sizes = True, []
    model.model.layers[-1].mlp.register_forward_hook(lambda *x: sizes.append(x[2].shape[1]))
    torch.manual_seed(last)
    tokens, mask = torch.randint(257, (1, 30)), (torch.arange(30) >= padding).long()[None]
    expected = formulas.forward(model, tokens[0, padding:]).logits
    options = {CACHE: new_cache(kind, model), "logits_to_keep": last}
    for start, end in ((0, 20), (20, 29), (29, 30)):
        found = model(tokens[:, start:end], mask[:, :end], **options).logits[0]
        assert len(found) == sizes[-1] == min(last, end - start)
        assert_close(found[padding - end :], expected[: end - padding][-len(found) :])


@pytest.mark.parametrize("windows", [[], [9, 0], [0, 5], [4, 7]], ids=str)
def test_generate_with_a_static_cache(windows):
    model, static = hybrid(layer_windows=windows), {"cache_implementation": "static"}
    for _ in range(2):  # transformers 4 uses the first cache again
        check_steps(Decoder(), model, logits_of(model), **static)
    check_steps(
        PCD(),
        hybrid(layer_encodings=[]),
        lambda x: formulas.pcd(hybrid(layer_encodings=[]), x),
        **static,
    )


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3},
        {"num_beams": 3, "cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_model": "hybrid"},
        {"prefill_chunk_size": 5},
        {"prefill_chunk_size": 5, "cache_implementation": "static"},
    ],
    ids=str,
)
def test_the_gates_follow_whatever_generate_does_to_the_cache(options):
    model, length = hybrid(), {"max_new_tokens": 12, "eos_token_id": 256}
    if "assistant_model" in options:
        options = {"assistant_model": hybrid(layer_windows=[8, 0])}
    expected = model.generate(
        TOKENS, use_cache=False, num_beams=options.get("num_beams", 1), **length
    )
    assert torch.equal(model.generate(TOKENS, **options, **length), expected)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_prefix_is_used_again_from_copies(kind):
    model = hybrid()
    cache = new_cache(kind, model)
    with torch.inference_mode(kind == "dynamic"):
        for part in TOKENS[:, :12].split(11, 1):
            model(part, **{CACHE: cache})
    for tail in ([1, 2], [3]):
        tokens = torch.tensor([PROMPTS[0][:12] + tail])
        found = model.generate(tokens, max_new_tokens=5, **{CACHE: copy.deepcopy(cache)})
        assert torch.equal(found, model.generate(tokens, max_new_tokens=5, use_cache=False))


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_windowed_layer_keeps_only_its_window(kind):
    model = hybrid(layer_windows=[4, 9])
    cache = new_cache(kind, model)
    for part in TOKENS.split([31, 1, 1], 1):
        model(part, **{CACHE: cache})
        for layer, window in zip(cache.layers, (4, 9), strict=True):
            assert layer.keys.untyped_storage().nbytes() <= window * 2 * 16 * 4
    assert cache.get_seq_length() == 33
    with pytest.raises(ValueError, match="cannot be cropped"):
        cache.crop(-1)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
@pytest.mark.parametrize(("encoding", "protected"), [("alibi", 0), ("fox+qdecay", 0), ("alibi", 4)])
@torch.no_grad()
def test_a_step_reads_only_the_keys_within_reach_and_copies_none(
    kind, encoding, protected, monkeypatch
):
    model, read = build(encoding, num_key_value_heads=4, qk_norm=True, protected=protected), []
    monkeypatch.setattr(one_query, "CALL_COST", 256)
    monkeypatch.setattr(one_query, "NEAR", 16)
    cache = (
        StaticCache(config=model.config, max_cache_len=999) if kind == "static" else DynamicCache()
    )

    def counted(*arguments, **options):
        step = decoding_step(*arguments, **options)
        read.append(step.keys_read.min())
        return step

    monkeypatch.setattr(modeling_decay, "decoding_step", counted)
    tokens, places = TOKENS.repeat(1, 25)[:, :800], []
    for part in tokens.split([797, 1, 1, 1], 1):
        found = model(part, **{CACHE: cache}).logits
        places.append(cache.layers[0].keys.data_ptr())
    assert_close(found[0, -1], model(tokens, use_cache=False).logits[0, -1])
    assert len(read) == 6 and max(read) < 400 and len(set(places[1:])) == 1


@pytest.mark.skipif(transformers.__version__ < "5", reason="there, crop(0) removes every token")
@torch.no_grad()
def test_cropping_nothing_from_a_static_cache_reads_nothing_on_the_host(monkeypatch):
    model = hybrid()
    cache = new_cache("static", model)
    model(TOKENS, past_key_values=cache)
    with monkeypatch.context() as patch:
        for read in ("__bool__", "__int__", "__index__", "item", "tolist"):
            patch.setattr(torch.Tensor, read, lambda _: pytest.fail("read on the host"))
        cache.crop(0)
    assert [int(x.get_seq_length()) for x in cache.layers] == [TOKENS.shape[1]] * 2


def test_gradients_pass_through_a_cache():
    """The first layer's keys need none, and must still be left as they were."""
    model, cache = hybrid(layer_windows=[0, 9]), DynamicCache()
    weight = model.model.layers[0].self_attn.q_proj.weight.requires_grad_()
    pieces = [model(x, **{CACHE: cache}).logits for x in TOKENS.split([20, 11, 1, 1], 1)]
    found, expected = (
        torch.autograd.grad(x.square().mean(), weight)[0]
        for x in (torch.cat(pieces, 1), model(TOKENS).logits)
    )
    assert_close(found, expected)


def test_keys_and_values_alone_serve_a_decay_that_keeps_no_gates():
    model, rebuilt = build("alibi+qdecay"), DynamicCache()
    for index, layer in enumerate(model(TOKENS[:, :-1])[CACHE].layers):
        rebuilt.update(layer.keys, layer.values, index)
    found = model(TOKENS[:, -1:], **{CACHE: rebuilt}).logits[0, 0]
    assert_close(found, logits_of(model)(PROMPTS[0])[-1])


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_the_bounds_follow_the_rows(kind):
    model, tokens = build("rope+gape"), TOKENS.view(3, 11)
    cache = new_cache(kind, model)
    for count in (11, 2):  # the second time, nothing may be left of the first
        cache.reset()
        for part in tokens[:, :count].split(count - 1, 1):
            model(part, **{CACHE: cache})
            cache.reorder_cache(torch.tensor([2, 0, 0]))
        for layer in cache.layers:
            expected = key_bounds(layer.keys[:, :, :count], layer.exposure[:, :, :count])
            torch.testing.assert_close(layer.bounds, expected)


def test_a_cache_without_the_gates_is_refused():
    model, llama = hybrid(), build("llama")
    with pytest.raises(ValueError, match="lacks this model's gates"):
        model(TOKENS, **{CACHE: llama(TOKENS)[CACHE]})
    with pytest.raises(ValueError, match="belongs to a model with a decay"):
        llama(TOKENS, **{CACHE: model(TOKENS)[CACHE]})
    with pytest.raises(ValueError, match="use a DynamicCache or a StaticCache"):
        model(TOKENS, **{CACHE: ((TOKENS, TOKENS),)})


def compiled(model, graphs):
    torch._dynamo.reset()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    return model


@pytest.mark.parametrize("cache", ["static", None])
def test_generating_compiles_whole_and_not_for_each_step(cache):
    model, graphs = hybrid(length_scale="reach" if cache else "none"), []
    options = {"count": 8, "cache_implementation": cache}
    check_steps(Decoder(), compiled(model, graphs), logits_of(model), **options)
    assert len(graphs) == (2 if cache else 3)


def test_training_on_packed_documents_compiles_whole():
    def gradients(model):
        positions = torch.arange(11).repeat(3)[None]
        loss = model.requires_grad_().train()(TOKENS, None, positions, labels=TOKENS).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(gradients(compiled(hybrid(), [])), gradients(hybrid()))


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_the_decay_is_applied_under_both_names(name):
    model = hybrid(attn_implementation=name)
    assert model.config._attn_implementation == name
    found, expected = model(TOKENS, output_attentions=True), formulas.forward(model, PROMPTS[0])
    assert_close(torch.cat(found.attentions), torch.stack(expected.attention))
    assert_close(found.logits[0], expected.logits)
    assert_close(model(TOKENS).logits[0], expected.logits)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loss_on_the_weights_reaches_the_gates(checkpointing):
    model = hybrid().requires_grad_().train()
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    attentions = model(TOKENS, output_attentions=True).attentions
    attentions[0][..., 0].sum().backward()
    assert len(attentions) == 2
    assert model.model.layers[0].self_attn.encoding.gate.weight.grad.any()


@pytest.mark.parametrize("name", ["vllm", "sglang", "paged|sdpa", "flash_attention_2"])
def test_another_attention_is_refused_whenever_it_is_set(name):
    model, refused = (
        hybrid(),
        pytest.raises(ValueError, match="knows nothing of this model's decay"),
    )
    assert not model.is_backend_compatible()
    with refused:
        model.set_attn_implementation(name)
    model.config._attn_implementation = name
    with refused:
        model(TOKENS)
    with refused:
        type(model)(model.config)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_classifiers_match_llamas_when_nothing_decays(head, side):
    options = {"num_labels": 3, "pad_token_id": 0}
    ours = getattr(modeling_decay, f"Decay{head}")(build("rope", **options).config).eval()
    config = build("llama", rms_norm_eps=1e-5, **options).config
    llama = getattr(transformers, f"Llama{head}")(config).eval()
    llama.model = build("llama", rms_norm_eps=1e-5).model
    ours.load_state_dict(llama.state_dict())
    inputs = padded(PROMPTS)
    if side == "right":
        inputs = {name: x.flip(1) for name, x in inputs.items()}
    real = inputs["attention_mask"].bool()
    labels = (
        torch.tensor([0, 2, 1])
        if "Sequence" in head
        else (inputs["input_ids"] % 3).where(real, -100)
    )
    found, expected = (x(**inputs, labels=labels) for x in (ours, llama))
    assert_close(found.logits[labels >= 0], expected.logits[labels >= 0])
    assert_close(found.loss, expected.loss)


@torch.no_grad()
def test_a_cache_that_would_give_wrong_logits_is_refused():
    model, tokens = hybrid(layer_windows=[0, 9]), torch.arange(20)[None]
    cache = model(tokens, use_cache=True)[CACHE]
    with pytest.raises(ValueError, match="must go on from the cache's 20"):
        model(tokens, cache_position=tokens[0], **{CACHE: cache})
    with pytest.raises(ValueError, match="cannot be cropped"):
        cache.crop(-15)
    with pytest.raises(ValueError, match="only some layers"):
        model(tokens, **{CACHE: cache})
    model = hybrid(layer_windows=[99])
    with pytest.raises(ValueError, match="raise max_cache_len"):
        model(tokens.repeat(1, 3), **{CACHE: new_cache("static", model)})


def test_the_weights_come_back_through_accelerates_hooks():
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    model = hybrid()
    expected = model(TOKENS, output_attentions=True).attentions
    add_hook_to_module(model.model.layers[0], AlignDevicesHook("cpu"))
    torch.testing.assert_close(model(TOKENS, output_attentions=True).attentions, expected)
