# `tiny`, with each sequence split over a ring of two ranks. `pretrain demo data.path=...` trains it.
extends: tiny
train:
  steps: 400
  seq_len: 512
  global_batch: 4
parallel:
  context: 2
validation:
  every: 100
checkpoint:
  every: 200
evaluation:
  lengths: [512, 1k, 2k, 4k]
  samples: 11
