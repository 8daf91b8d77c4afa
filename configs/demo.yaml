# What `pretrain demo` trains: the study's model, with each sequence split over a ring of two ranks.
extends: study
sweep: []
model:
  encoding: alibi+qdecay
  length_scale: reach
train:
  steps: 1200
parallel:
  context: 2
validation:
  sequences: 32
evaluation:
  tasks: [facts, perplexity]
  lengths: [128, 512, 2k]
  samples: 44
