"""The peers of tools/bench_commands.py: the shortest scripts that do the same with transformers.

    python tools/stock_commands.py train|generate|eval MODEL TEXT TOKENS

`train` starts from MODEL's config and tokenizer, and leaves its weights there for the others.
"""

import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

NEW_TOKENS = 32


def main(command: str, folder: str, text: str, tokens: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor([tokenizer(Path(text).read_text())["input_ids"][: int(tokens)]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if command == "train":
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
        adam, start = torch.optim.AdamW(model.parameters()), time.perf_counter()
        model(**inputs, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        print(time.perf_counter() - start)
        model.save_pretrained(folder)
        torch.save(adam.state_dict(), Path(folder, "optimizer.pt"))
        return
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    if command == "eval":
        print(model(**inputs, labels=ids, use_cache=False).loss.item())
    else:
        print(
            tokenizer.decode(model.generate(**inputs, max_new_tokens=NEW_TOKENS)[0, -NEW_TOKENS:])
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
