# Length extrapolation: train 360m on 4K windows, and test it on up to 16 times that.
# Sized for 8 H100s. `compare-4k-64k` sweeps it over encodings.
extends: 360m
train:
  seq_len: 4096
  # A kept step of the stable phase can be cooled down, or extended to 64K, with `init_from`.
  schedule: wsd
  final_lr: 0
parallel:
  data: 8
checkpoint:
  milestone_every: 2800
evaluation:
  tasks: [perplexity, ruler, needle, "needle:likelihood", inside]
  lengths: [4k, 8k, 16k, 32k, 64k]
  jobs: 8
