# 360M parameters with GPT-2's tokenizer, on 7.3B tokens. Sized for one H100.
extends: 125m
model:
  layers: 24
  width: 1024
  heads: 16
  mlp_width: 2816
train:
  steps: 14000
  lr: 3e-4
