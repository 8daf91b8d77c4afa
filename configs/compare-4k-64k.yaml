# A fair comparison at 360M, for `pretrain sweep`: every encoding is scored with the length scale,
# and RoPE with YaRN too. Give `model.encoding=A,B` for other encodings.
extends: train-4k-test-64k
sweep:
  - model.encoding=rope,nope,alibi+qdecay
  - model.encoding=rope evaluation.rope_scaling=yarn evaluation.rope_factor=16
