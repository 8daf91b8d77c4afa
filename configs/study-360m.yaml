# The papers' claims at 360M parameters, trained at 4K and tested to 64K. Sized for 8 H100s a run.
# It stays with bytes, under which each recall example fills a sequence exactly.
extends: study-defaults
data:
  validation_share: 0.01
  sources:
    # Yours: 6 GB of text, with documents of 64 KB or more, such as books.
    text: {path: data/study-360m/text, inputs: corpus/, weight: 8}
    facts: {path: data/study-360m/facts, inputs: builtin:facts/documents=200000/length=4096, weight: 1}
    short: {path: data/study-360m/short, inputs: builtin:facts/documents=6000000/length=128, weight: 1}
model:
  layers: 28
  width: 1024
  heads: 16
  mlp_width: 2816
train:
  steps: 14000
  seq_len: 4096
  global_batch: 128
  lr: 3e-4
parallel:
  data: 8
evaluation:
  tasks:
    [perplexity, facts, "perplexity:inside", "facts:inside",
     niah_single_1, niah_multikey_2, niah_multikey_3, vt, cwe, fwe]  # those of RULER with no download
  lengths: [4k, 8k, 16k, 32k, 64k]
  samples: 550
  seed: 0
  jobs: 8
sweep:
  - model.encoding=rope,alibi,alibi+qdecay,p-rope+gape seed=0,1,2
  - model.encoding=nope,p-rope,fox,fox+qdecay,rope+gape,nope+gape seed=0
  - model.encoding=alibi+qdecay model.qdecay.gate=sigmoid,softplus seed=0,1,2
  - model.encoding=alibi+qdecay model.qdecay.floor=1 seed=0,1,2
  - model.encoding=rope seed=0,1,2 evaluation.rope_scaling=yarn evaluation.rope_factor=16
