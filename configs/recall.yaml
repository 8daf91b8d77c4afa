# The smallest recipe that learns `lookup`. docs/results.md has its figures.
data:
  validation_share: 0.1
  sources:
    text: {path: data/recall/text, inputs: "builtin:python", weight: 2}
    lookup: {path: data/recall/lookup, inputs: builtin:lookup/documents=13000, weight: 3}
    # Short examples have no filler to search, so the lookup is learned from them first.
    short: {path: data/recall/short, inputs: builtin:lookup/documents=50000/length=32, weight: 3}
model:
  encoding: alibi+qdecay
  local_mixing: kv_shift
  length_scale: reach
  qdecay:
    cutoff: 12  # this penalty can leave a question's decay above 9 nats
  slope_order: standard  # as when its results were measured
  layers: 2
  width: 64
  heads: 4
  mlp_width: 128
train:
  steps: 1200
  seq_len: 128
  global_batch: 16
  lr: 6e-3
  schedule: wsd
  cooldown: 0.3
  final_lr: 0
  gate_lr_multiplier: 4
  reach_penalty: 0.3
validation:
  every: 600
  sequences: 32
checkpoint:
  every: 600
  keep: 1
evaluation:
  tasks: [lookup, perplexity]
  lengths: [128, 2k, 64k]
  samples: 16
