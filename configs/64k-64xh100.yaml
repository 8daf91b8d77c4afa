# 8b on 64K windows, 168B tokens. Sized for 8 nodes of 8 H100s.
# Each node is one ring, and only ZeRO's traffic leaves it.
# Web pages alone leave such windows little context: see what `pretrain plan` says of your data.
extends: 8b
train:
  seq_len: 65536
  global_batch: 64
parallel:
  data: 8
  tensor: 1
  context: 8
  zero: 3
validation:
  sequences: 8
