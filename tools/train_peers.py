"""What our training step is timed beside: transformers' Llama in a plain AdamW loop."""

from collections.abc import Callable

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from pretrain.data.batches import pack
from pretrain.model.weights import vocabulary_rows
from pretrain.training.preflight import RunSpec


def llama_step(spec: RunSpec, device: torch.device, compiled: bool) -> Callable[[], float]:
    sizes, train = spec.architecture, spec.config.train
    on_gpu = device.type == "cuda"
    config = LlamaConfig(
        # Padded like ours, or its output layer would miss the tensor cores.
        vocab_size=vocabulary_rows(sizes.vocab_size, 1) if on_gpu else sizes.vocab_size,
        hidden_size=sizes.width,
        intermediate_size=sizes.mlp_width,
        num_hidden_layers=sizes.layers,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_size,
        tie_word_embeddings=sizes.tie_embeddings,
        use_cache=False,
    )
    with device:
        model = LlamaForCausalLM(config)
    adam = torch.optim.AdamW(model.parameters(), train.lr, fused=on_gpu)
    if compiled:  # layer by layer, so that all share one graph and it compiles in seconds
        for layer in model.model.layers:
            layer.compile()
        model.loss_function = torch.compile(model.loss_function)
    batch = pack([spec.mix.read(sequence) for sequence in spec.phase.sequences(1)], train.seq_len)
    batches = batch.tokens.to(device).split(spec.config.micro_batch)

    def step() -> float:
        for tokens in batches:
            with torch.autocast(device.type, torch.bfloat16, enabled=train.dtype == "bfloat16"):
                # With no mask, transformers 4 would build a dense one and lose its fast kernels.
                loss = model(tokens, torch.ones_like(tokens), labels=tokens).loss / len(batches)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)
        adam.step()
        adam.zero_grad()
        return loss.item()  # waits for the device

    return step
