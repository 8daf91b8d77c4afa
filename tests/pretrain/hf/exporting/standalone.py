"""Load exports as someone without this project would, and save their logits."""

import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

for name in ("pretrain", "data_prep", "decay_attention", "megatron", "deepspeed"):
    sys.modules[name] = None  # importing it now fails


def check_as_a_citizen(model, tokenizer, tokens, scratch):
    short = tokens[:, :20]
    batch = tokenizer([text, text[:20]], return_tensors="pt", padding=True, padding_side="right")
    torch.testing.assert_close(
        model(**batch).logits[1, :20], model(short).logits[0], atol=1e-4, rtol=0
    )

    generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    settings = {"max_new_tokens": 3, "do_sample": False}
    (found,) = generate(text[:20], return_tensors=True, **settings)
    assert found["generated_token_ids"] == model.generate(short, **settings)[0].tolist()

    with torch.enable_grad():
        output = model.train()(short, labels=short)
        output.loss.backward()
    expected = torch.nn.functional.cross_entropy(output.logits[0, :-1], short[0, 1:])
    torch.testing.assert_close(output.loss, expected)
    assert all(parameter.grad.any() for parameter in model.parameters())
    torch.optim.SGD(model.parameters(), 0.01).step()
    assert model.eval()(short, labels=short).loss < output.loss

    model.save_pretrained(scratch)
    again = transformers.AutoModelForCausalLM.from_pretrained(scratch, trust_remote_code=True)
    assert torch.equal(again(tokens).logits, model(tokens).logits)


def check_other_uses(folder, model, tokens):
    def load(kind, **options):
        auto = getattr(transformers, f"AutoModel{kind}")
        return auto.from_pretrained(folder, trust_remote_code=True, **options)

    narrow = load("ForCausalLM", dtype=torch.bfloat16)
    for name, parameter in narrow.named_parameters():
        is_gate = ".encoding." in name or ".local_mixing." in name
        assert parameter.dtype == (torch.float32 if is_gate else torch.bfloat16), name
    assert narrow(tokens).logits.isfinite().all()
    assert narrow.bfloat16()(tokens).logits.isfinite().all()

    expected = model(tokens, output_hidden_states=True)
    for name in ("sdpa", "eager"):
        found = load("ForCausalLM", attn_implementation=name)(tokens, output_attentions=True)
        torch.testing.assert_close(found.logits, expected.logits, atol=1e-4, rtol=0)
        assert found.attentions[0].shape[2:] == (tokens.shape[1],) * 2
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(tokens).logits, expected.logits)

    for kind, places in (("Sequence", -1), ("Token", slice(None))):
        classifier = load(f"For{kind}Classification", num_labels=3)
        assert 0.01 < classifier.score.weight.std() < 0.04  # drawn anew, as Llama's is
        scores = classifier.score(expected.hidden_states[-1][:, places])
        torch.testing.assert_close(classifier(tokens).logits, scores)

    # As vLLM's and SGLang's transformers backends do.
    transformers.AttentionInterface.register("server", lambda *_, **__: None)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    config._attn_implementation = "server"
    with pytest.raises(ValueError, match="knows nothing of this model's decay"):
        transformers.AutoModel.from_config(config, trust_remote_code=True)


def check_new_parts(folder):
    options = {"sinks": True, "output_gate": True, "local_mixing": "conv", "encoding": "fox"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=True, dtype=torch.bfloat16, **options
    )
    for name, value in (
        model.config.as_architecture().build_parts(1, {}, model.dtype).named_parameters(1)
    ):
        torch.testing.assert_close(model.get_parameter(name), value, atol=0, rtol=0)


major, text, out, *folders = sys.argv[1:]
assert transformers.__version__.startswith(major)
torch.set_grad_enabled(False)
results = {}
for folder in map(Path, folders):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    tokens = tokenizer(text, return_tensors="pt")["input_ids"]

    cache, steps = None, []
    for part in tokens.split([tokens.shape[1] - 9, 7, 1, 1], 1):
        output = model(part, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        steps.append(output.logits[0])

    padded = torch.nn.functional.pad(tokens, (5, 0), value=7)
    mask = (torch.arange(padded.shape[1]) >= 5).long()[None]
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    results |= {
        f"{folder.name}/whole": model(tokens).logits[0],
        f"{folder.name}/cached": torch.cat(steps),
        f"{folder.name}/padded": model(padded, attention_mask=mask, position_ids=positions).logits[
            0, 5:
        ],
    }

    settings = {"max_new_tokens": 4, "num_beams": 2}
    beams = model.generate(padded, attention_mask=mask, **settings)[:, 5:]
    assert torch.equal(beams, model.generate(tokens, use_cache=False, **settings)), folder
    settings["cache_implementation"] = "static"
    assert torch.equal(beams, model.generate(tokens, **settings)), folder

    if folder.name == "alibi":
        check_new_parts(folder)
    if folder.name == "hybrid":
        check_other_uses(folder, model, tokens)
    if folder.name in ("rope+gape", "fox+qdecay", "tied", "user", "hybrid"):
        check_as_a_citizen(model, tokenizer, tokens, Path(out).with_name(folder.name))
save_file(results, out)
