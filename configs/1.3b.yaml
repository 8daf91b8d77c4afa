# 1.3B parameters with GPT-2's tokenizer, on 26B tokens. Sized for one H100.
extends: 125m
model:
  layers: 24
  width: 2048
  heads: 16
  mlp_width: 5504
train:
  steps: 25000
  global_batch: 256
  lr: 2e-4
