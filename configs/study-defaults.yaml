# Chooses the gates' defaults, on another task and other seeds than the study's. See docs/results.md.
data:
  validation_share: 0.1
  sources:
    text: {path: data/study/text, inputs: "builtin:python", weight: 1}
    facts: {path: data/study/facts, inputs: builtin:facts/documents=10000/length=128, weight: 2}
    # Without short examples, whose answers are dense, recall takes far longer to be learned.
    short: {path: data/study/short, inputs: builtin:facts/documents=30000/length=32, weight: 2}
model:
  slope_order: standard  # as when its results were measured
  layers: 2
  width: 64
  heads: 4
  mlp_width: 128
train:
  steps: 1600
  seq_len: 128
  global_batch: 8
  lr: 6e-3
  schedule: wsd
  cooldown: 0.3
  final_lr: 0
validation:
  every: 400
  sequences: 128
checkpoint:
  every: 400
  keep: 1
evaluation:
  tasks: [facts]
  lengths: [128, 512, 2k]
  samples: 110
  seed: 1
sweep:
  - model.encoding=alibi+qdecay model.qdecay.gate=relu train.gate_lr_multiplier=0.2,1,5 seed=100,101
  - model.encoding=alibi+qdecay model.qdecay.gate=sigmoid,softplus train.gate_lr_multiplier=1 seed=100,101
  - model.encoding=p-rope+gape model.gape.strength=1,16 train.gate_lr_multiplier=1,5 seed=100,101
