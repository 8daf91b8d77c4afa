# 1.3b on 64K windows, 26B tokens. Sized for one node of 8 H100s.
# Web pages alone leave such windows little context: see what `pretrain plan` says of your data.
extends: 1.3b
model:
  rope:
    base: 500000
train:
  seq_len: 65536
  global_batch: 16
parallel:
  data: 2
  context: 4
validation:
  sequences: 8
