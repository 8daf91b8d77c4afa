# The study's model and its ten encodings. `study-full` has all of docs/results.md.
data:
  validation_share: 0.1
  sources:
    text: {path: data/study/text, inputs: "builtin:python", weight: 1}
    facts: {path: data/study/facts, inputs: builtin:facts/documents=10000/length=128, weight: 2}
    # Without short examples, whose answers are dense, recall takes far longer to be learned.
    short: {path: data/study/short, inputs: builtin:facts/documents=30000/length=32, weight: 2}
model:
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
  tasks: [perplexity, facts, "perplexity:inside", "facts:inside"]
  lengths: [128, 256, 512, 1k, 2k]
  samples: 110
sweep:
  - model.encoding=rope,alibi,alibi+qdecay,p-rope+gape seed=0,1,2
  - model.encoding=nope,p-rope,fox,fox+qdecay,rope+gape,nope+gape seed=0
  - model.encoding=alibi+qdecay model.qdecay.gate=sigmoid,softplus seed=0,1,2
  - model.encoding=alibi+qdecay model.qdecay.floor=1 seed=0,1,2
  - model.encoding=rope seed=0,1,2 evaluation.rope_scaling=yarn evaluation.rope_factor=16
