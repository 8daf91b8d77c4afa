# 124M parameters with GPT-2's tokenizer, on 2.6B tokens. Sized for one H100.
data:
  tokenizer: openai-community/gpt2
model:
  encoding: alibi+qdecay
  length_scale: auto
  layers: 12
  width: 768
  heads: 12
  mlp_width: 2048
  tie_embeddings: true
train:
  steps: 5000
  seq_len: 4096
  global_batch: 128
  lr: 6e-4
validation:
  every: 250
checkpoint:
  every: 500
