# Half a million parameters with the `bytes` tokenizer: for trying things on a CPU.
model:
  encoding: alibi+qdecay
  length_scale: auto
  slope_order: standard  # as when its results were measured
  layers: 2
  width: 128
  heads: 4
  kv_heads: 2
train:
  steps: 200
  seq_len: 256
  global_batch: 8
  lr: 3e-3
validation:
  every: 50
checkpoint:
  every: 100
evaluation:
  samples: 11
