"""Tiny models with random weights, large enough that positions change the best token."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from data_prep.tokenization.tokenizer import END_OF_TEXT, ByteTokenizer
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.hf.modeling.configuration_decay import DecayConfig
from pretrain.hf.modeling.modeling_decay import DecayForCausalLM

BASE, SPAN, END = 1e6, 16, 256
SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "tie_word_embeddings": False,
}
PROMPTS = [list(b"the key is 4711. What is the key?"), list(b"ring"), list(b"rate, clock")]


def build(kind, **changes):
    """`kind` is one of our encodings, or a model type of transformers."""
    settings = SIZES | {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None} | changes
    if kind in BUILTIN_ENCODINGS:
        options = {"rope": {"base": BASE}, "gape": {"span": SPAN, "strength": 1}}
        options |= {"decay": {}, "qdecay": {}}
        settings = {"encoding_options": options, "qk_norm": False} | settings
        model = DecayForCausalLM(DecayConfig(encoding=kind, **settings))
    else:
        settings = {"rope_theta": BASE} | settings
        settings = {name: value for name, value in settings.items() if value != "default"}
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "norm" not in name and "ln_" not in name:
            weight.data.normal_(0, 0.3, generator=generator)
    return model.eval().requires_grad_(False)


@functools.cache
def byte_tokenizer():
    backend = ByteTokenizer().backend
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT)


def padded(rows):
    width = max(map(len, rows))
    ids = torch.tensor([[0] * (width - len(row)) + row for row in rows])
    mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
    return {"input_ids": ids, "attention_mask": mask}


def steps(decoder, model, rows, count=4, **settings):
    """Decode as one batch. Returns the new tokens and their logits, [rows, count, vocabulary]."""
    output = decoder.generate(
        model, **padded(rows), max_new_tokens=count, output_logits=True,
        return_dict_in_generate=True, **settings,
    )  # fmt: skip
    return output.sequences[:, -count:].tolist(), torch.stack(output.logits, 1)


def assert_close(found, expected):
    torch.testing.assert_close(found.double(), expected.double(), atol=5e-4, rtol=0)
