import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.decoding import PCD, continuation_logits, decoder_named
from pretrain.decoding.decoder import Decoder
from pretrain.errors import UserError
from tests.pretrain.decoding import formulas
from tests.pretrain.decoding.tiny import (
    BASE,
    PROMPTS,
    assert_close,
    build,
    byte_tokenizer,
    padded,
    steps,
)

ROOT = Path(__file__).parents[3]
CONTRASTABLE = ["llama", *(name for name in BUILTIN_ENCODINGS if name != "nope")]
LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
STOCK = {
    "linear": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "yarn": ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    "llama 3": ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA_3}}),
    "sliding window": ("mistral", {"sliding_window": 8}),
    "qk-norm": ("qwen3", {}),
    "partial rotation": ("phi", {"partial_rotary_factor": 0.5}),
    "interleaved pairs": ("cohere", {"logit_scale": 1.0, "head_dim": "default"}),
    "two bases": ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}),
}


def check_steps(decoder, model, expected, rows=PROMPTS, **settings):
    """Each step of a cached, padded batch against `expected(tokens)` for its row alone."""
    tokens, logits = steps(decoder, model, rows, **settings)
    for prompt, new, found in zip(rows, tokens, logits, strict=True):
        wanted = expected(prompt + new[:-1])[len(prompt) - 1 :]
        assert_close(found, wanted)
        assert settings.get("do_sample") or new == wanted.argmax(-1).tolist()
    return tokens


@pytest.mark.parametrize("kind", CONTRASTABLE)
def test_every_encoding_follows_the_formulas(kind):
    model = build(kind)
    tokens = check_steps(PCD(), model, lambda tokens: formulas.pcd(model, tokens))
    assert tokens != steps(Decoder(), model, PROMPTS)[0]


@settings(max_examples=12)
@given(
    kind=st.sampled_from(["llama", "p-rope+gape", "fox+qdecay"]),
    rows=st.lists(st.lists(st.integers(0, 256), min_size=1, max_size=9), min_size=1, max_size=3),
    alpha=st.floats(0, 1),
    beta=st.floats(0.1, 4),
    ratio=st.floats(1e-5, 1),
    gamma=st.integers(1, 300),
    rate_factor=st.floats(1, 5),
    gate_floor=st.floats(0, 3),
)
def test_any_options_follow_the_formulas(kind, rows, **options):
    model = build(kind)
    check_steps(PCD(**options), model, lambda x: formulas.pcd(model, x, **options), rows, count=2)


@pytest.mark.parametrize("name", STOCK)
def test_stock_models_follow_a_twin_with_other_frequencies(name):
    kind, changes = copy.deepcopy(STOCK[name])
    model = build(kind, **changes)
    twin = copy.deepcopy(model)
    for key, buffer in twin.named_buffers():
        if key.endswith("inv_freq"):
            buffer.copy_(formulas.over_rotated(buffer, ratio=1e-3))

    def expected(tokens):
        standard, local = (x(torch.tensor([tokens])).logits[0] for x in (model, twin))
        return formulas.contrasted(standard, local)

    check_steps(PCD(ratio=1e-3), model, expected)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_frequencies_that_change_with_the_length(kind):
    scaling = {"rope_type": kind, "factor": 2.0}
    if kind == "longrope":
        scaling |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "attention_factor": 1.0}
        scaling |= {"original_max_position_embeddings": 16}
    model = build("llama", max_position_embeddings=16, rope_scaling=scaling)
    for tokens in (PROMPTS[0], PROMPTS[1]):
        stretch = max(1, 2 * len(tokens) / 16 - 1)
        theta = formulas.frequencies(BASE * stretch ** (16 / 14), 16)
        if kind == "longrope":
            theta = formulas.frequencies(BASE, 16) / (3 if len(tokens) > 16 else 1)
        standard, local = (
            formulas.forward(model, tokens, change=lambda _, x=x: x).logits
            for x in (theta, formulas.over_rotated(theta))
        )
        found = steps(PCD(), model, [tokens], count=1)[1]
        assert_close(found[0, 0], formulas.contrasted(standard, local)[-1])


def test_a_model_with_a_table_of_angles():
    model = build("gptj", rotary_dim=4, max_position_embeddings=64)
    twin = copy.deepcopy(model)
    angles = torch.arange(64)[:, None] * formulas.over_rotated(
        formulas.frequencies(1e4, 4), 1, 0.01
    )
    for module in (x for x in twin.modules() if hasattr(x, "embed_positions")):
        module.embed_positions = torch.cat([angles.sin(), angles.cos()], 1).float()

    def expected(tokens):
        return formulas.contrasted(*(x(torch.tensor([tokens])).logits[0] for x in (model, twin)))

    check_steps(PCD(alpha=1, ratio=0.01), model, expected)


@pytest.mark.parametrize(
    "settings",
    [{"use_cache": False}, {"cache_implementation": "static"}, {"do_sample": True}],
    ids=str,
)
def test_other_ways_to_generate(settings):
    model = build("llama")
    torch.manual_seed(0)
    check_steps(PCD(), model, lambda tokens: formulas.pcd(model, tokens), **settings)


def test_a_static_cache_may_be_used_before_and_after():
    model, static = build("llama"), {"cache_implementation": "static"}
    for decoder in (Decoder(), PCD(), Decoder()):
        assert steps(decoder, model, PROMPTS, **static)[0] == steps(decoder, model, PROMPTS)[0]


@pytest.mark.parametrize("kind", ["llama", "fox+qdecay"])
def test_both_caches_follow_the_beams(kind):
    model, inputs = build(kind), padded(PROMPTS) | {"num_beams": 3, "max_new_tokens": 6}
    cached = PCD().generate(model, **inputs)
    assert torch.equal(cached, PCD().generate(model, **inputs, use_cache=False))


@pytest.mark.parametrize("kind", ["llama", "alibi+qdecay"])
@pytest.mark.parametrize("sample", [False, True])
def test_beta_0_is_plain_decoding(kind, sample):
    model, inputs = build(kind), padded(PROMPTS) | {"max_new_tokens": 8, "do_sample": sample}
    torch.manual_seed(0)
    plain = model.generate(**inputs)
    torch.manual_seed(0)
    assert torch.equal(PCD(beta=0, gamma=1).generate(model, **inputs), plain)


def test_both_passes_run_as_one_batch_on_one_set_of_weights():
    model, calls = build("llama"), []
    model.lm_head.register_forward_hook(lambda _, args, __: calls.append(args[0].shape[:2]))
    with PCD().applied(model):
        calls.clear()
        output = model.generate(**padded(PROMPTS), max_new_tokens=3, return_dict_in_generate=True)
    assert calls == [(6, 1)] * 3
    cache = output.get("cache") or output.past_key_values
    assert len(cache.layers[0].keys) == 6


def snapshot(model):
    """Everything that any module holds, by identity."""
    return [
        (name, {k: id(v) for k, v in value.items()} if isinstance(value, dict) else id(value))
        for module in model.modules()
        for name, value in sorted(vars(module).items())
    ]


@pytest.mark.parametrize("name", ["pcd", "dola-high", "ms-poe:first_layer=0"])
@pytest.mark.parametrize("kind", ["llama", "rope+gape", "fox+qdecay"])
def test_the_model_is_left_as_it_was_even_after_an_exception(name, kind):
    kind = "rope" if "ms-poe" in name and "fox" in kind else kind
    model, decoder = build(kind), decoder_named(name)
    plain, before = steps(Decoder(), model, PROMPTS)[1], snapshot(model)
    steps(decoder, model, PROMPTS)
    assert snapshot(model) == before

    def interrupt(*_):
        raise KeyboardInterrupt

    with (
        pytest.raises(KeyboardInterrupt),
        decoder.applied(model),
        model.model.layers[1].mlp.register_forward_hook(interrupt),
    ):
        model.generate(**padded(PROMPTS), max_new_tokens=2)
    assert snapshot(model) == before
    assert torch.equal(steps(Decoder(), model, PROMPTS)[1], plain)


def test_a_wrapped_model_is_contrasted():
    class Adapter(torch.nn.Module):  # as PEFT's models do
        def generate(self, **inputs):
            return self.inner.generate(**inputs)

    adapter = Adapter()
    adapter.inner = build("llama")
    check_steps(PCD(), adapter, lambda tokens: formulas.pcd(adapter.inner, tokens))


def test_a_pipeline_is_contrasted():
    model, tokenizer = build("llama"), byte_tokenizer()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    with PCD().applied(model):
        (result,) = pipeline("ring", max_new_tokens=4, do_sample=False, return_tensors=True)
    assert result["generated_token_ids"][4:] == steps(PCD(), model, [PROMPTS[1]])[0][0]


@pytest.mark.parametrize("kind", ["llama", "nope+gape"])
def test_continuations_are_scored_as_the_formulas_say(kind):
    model, tails = build(kind), [[5], [9, 8, 7, 6], [1, 2]]
    results = continuation_logits(model, byte_tokenizer(), PROMPTS, tails, decoder=PCD())
    for prompt, tail, found in zip(PROMPTS, tails, results, strict=True):
        tokens, first = prompt + tail[:-1], len(prompt) - 1
        assert_close(found.standard, formulas.forward(model, tokens).logits[first:])
        assert_close(found.contrasted, formulas.pcd(model, tokens)[first:])


@pytest.mark.filterwarnings("error:PCD")
@pytest.mark.parametrize(("base", "ratio"), [(1e4, 0.01), (100, 0.1), (2e4, 1e-4)])
def test_the_default_ratio_never_takes_the_base_to_1(base, ratio):
    model = build("llama", rope_theta=base)
    assert_close(steps(PCD(), model, PROMPTS)[1], steps(PCD(ratio=ratio), model, PROMPTS)[1])


def test_a_base_of_1_runs_with_a_warning():
    with pytest.warns(UserWarning, match="B' = 0.0001 × 10000 = 1,"):
        assert len(steps(PCD(ratio=1e-4), build("llama", rope_theta=1e4), PROMPTS)[0]) == 3


@pytest.mark.parametrize("kind", ["nope", "gpt2"])
def test_a_model_with_nothing_to_contrast_is_refused(kind):
    with pytest.raises(UserError, match="nothing to contrast"):
        steps(PCD(), build(kind), PROMPTS)


def test_misuse_is_refused():
    model, inputs = build("llama"), padded(PROMPTS)
    with PCD().applied(model), pytest.raises(UserError, match="`applied` block"):
        PCD().generate(model, **inputs)
    with PCD().applied(model), pytest.raises(UserError, match="cannot take `labels`"):
        model(**inputs, labels=inputs["input_ids"])
    output = model(**inputs, use_cache=True)
    name = "cache" if "cache" in output else "past_key_values"
    with PCD().applied(model), pytest.raises(UserError, match="not made under PCD"):
        model(input_ids=inputs["input_ids"][:, :1], **{name: output[name]})


def test_under_transformers_4():
    older = Path(sys.prefix, "transformers-4")
    assert older.is_dir(), "`make test` installs transformers 4 for this test"
    script = (
        "import sys, pytest, transformers\n"
        "assert transformers.__version__.startswith('4.57')\n"
        "import pretrain.decoding\n"
        "assert not {'megatron', 'deepspeed', 'mlflow', 'webdataset'} & set(sys.modules)\n"
        "sys.exit(pytest.main(sys.argv[1:]))"
    )
    files = [
        Path(__file__),
        *(Path(__file__).with_name(f"test_{x}.py") for x in ("baselines", "prefill")),
    ]
    files += [
        ROOT / "tests/pretrain/hf" / x for x in ("modeling/test_model.py", "test_device_map.py")
    ]
    chosen = ["-q", "-p", "no:cacheprovider", "-p", "pytest_timeout"]
    chosen += ["-k", "not transformers_4 and (stock or not on_one_device)"]
    path = os.pathsep.join([str(older), str(ROOT / "kernels")])
    result = subprocess.run(
        [sys.executable, "-c", script, *files, *chosen],
        env=os.environ | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=ROOT, capture_output=True, text=True,
    )  # fmt: skip
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 8}),
        ("fox+qdecay", {"layer_windows": [8, 0]}),
        ("rope+gape", {}),
    ],
)
def test_a_long_prompts_passes_take_turns_with_the_same_result(kind, changes, monkeypatch):
    model, sizes = build(kind, **changes), []
    expected = steps(PCD(), model, PROMPTS), PCD().logits(model, **padded(PROMPTS), use_cache=False)
    monkeypatch.setattr("pretrain.decoding.pcd.LONG_PROMPT", 2)
    model.lm_head.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    tokens, logits = steps(PCD(), model, PROMPTS)
    assert (tokens, sizes) == (expected[0][0], [3, 3, 6, 6, 6])
    assert_close(logits, expected[0][1])
    assert_close(PCD().logits(model, **padded(PROMPTS), use_cache=False)[1], expected[1][1])
