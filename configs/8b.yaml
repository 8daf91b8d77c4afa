# Llama 3 8B's shape: 7.4B parameters with GPT-2's tokenizer, 8.0B with Llama 3's. 168B tokens.
# Sized for 8 H100s.
extends: 125m
model:
  layers: 32
  width: 4096
  heads: 32
  kv_heads: 8
  mlp_width: 14336
  tie_embeddings: false
  rope:
    base: 500000
train:
  steps: 40000
  global_batch: 1024
  lr: 3e-4
parallel:
  data: 4
  tensor: 2
checkpoint:
  every: 100
  milestone_every: 10000
