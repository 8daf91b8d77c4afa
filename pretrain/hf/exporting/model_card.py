"""An export's README.md. It names no path, host or data set: those are the owner's to publish."""

import json
import math
from typing import Any

from pretrain.checkpoint.format import Checkpoint
from pretrain.hf.origin import Origin

from .comparison import Comparison

_CARD = """\
---
{metadata}
---

# A language model with the `{encoding}` position encoding

{history}

| | |
|---|---|
{rows}

## Use

It needs torch and transformers, 4.57 or later.{code}

```python
from transformers import pipeline

generate = pipeline("text-generation", "FOLDER_OR_NAME"{trust})
print(generate("Once upon a time", max_new_tokens=50)[0]["generated_text"])
```

For LoRA, give PEFT `target_modules={lora}`.

## Check

{check}
"""
_LORA_TARGETS = [f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")]
_OWN_CODE = (
    " The model's code is in the `.py` files here: read them before you trust them. "
    "Where decay-pretrain is installed, its GPU kernels take over."
)


def model_card(
    checkpoints: list[Checkpoint],
    config: dict[str, Any],
    origin: Origin,
    comparison: Comparison | None,
) -> str:
    checkpoint, steps = checkpoints[-1], [x.step for x in checkpoints]
    sizes, train, own = checkpoint.architecture, checkpoint.settings["train"], "auto_map" in config
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["decay-pretrain", *dict.fromkeys(sizes.encodings)],
        **({"base_model": origin.hub_name} if origin.hub_name else {}),
    }
    rows = {
        "Architecture": f"`{config['architectures'][0]}`",
        "Parameters": f"{sum(math.prod(checkpoint.shape(x)) for x in checkpoint.names()):,}",
        "Layers": sizes.layers,
        "Width": sizes.width,
        "Heads": f"{sizes.heads} of size {sizes.head_size}; {sizes.kv_heads} for keys and values",
        "Vocabulary": f"{sizes.vocab_size:,}",
        "Weights": config["dtype"],
    }
    if sizes.layer_windows:
        rows["Windows, by layer"] = ", ".join(str(x or "none") for x in sizes.layer_windows)
    if (scale := config.get("length_scale", "none")) != "none":
        rows["Length scale"] = f"`{scale}`, past {config['trained_length']:,} tokens"
    if sizes.cutoff:
        rows["Cutoff"] = f"{sizes.cutoff:g} nats, past {config['trained_length']:,} tokens"
    if sizes.protected:
        rows["Protected from the decay"] = f"a document's first {sizes.protected:,} keys"
    if sizes.local_mixing != "none":
        rows["Local mixing"] = f"`{sizes.local_mixing}`"
    ends = [*(phase.steps_before for phase in checkpoint.phases[1:]), checkpoint.step]
    phases = ", then ".join(
        f"{end - x.steps_before:,} steps of {x.global_batch:,} sequences of {x.seq_len:,} tokens"
        for x, end in zip(checkpoint.phases, ends, strict=False)
    )
    history = (
        f"Trained with decay-pretrain for {phases}, in {train['dtype']}."
        if checkpoint.step
        else "Converted with decay-pretrain, and not trained further."
    )
    if len(steps) > 1:
        history += f" Its weights are the mean of those at {describe_steps(steps)}."
    if origin.model_type:
        history += " It started from another model, whose licence applies."
    return _CARD.format(
        metadata="\n".join(f"{key}: {json.dumps(value)}" for key, value in metadata.items()),
        encoding=sizes.encoding_label,
        history=history,
        rows="\n".join(f"| {name} | {value} |" for name, value in rows.items()),
        code=_OWN_CODE if own else "",
        trust=", trust_remote_code=True" if own else "",
        lora=json.dumps(_LORA_TARGETS),
        check=describe_check(comparison, len(steps)),
    )


def describe_steps(steps: list[int]) -> str:
    *older, newest = sorted(steps)
    return f"steps {', '.join(map(str, older))} and {newest}"


def describe_check(comparison: Comparison | None, steps: int) -> str:
    if comparison is None:
        return "Its logits were not compared with the trainer's."
    error = f"{comparison.error:.1e} (relative RMS; the limit was {comparison.limit:.1e})"
    if steps == 1:
        return f"On a test sequence its logits differ from the checkpoint's by {error}."
    return (
        "Each weight was read back, and is the steps' mean. Given each step's own weights, its "
        f"logits on a test sequence matched that step's, at worst to {error}."
    )
