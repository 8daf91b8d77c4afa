# 8b on 64K windows, 168B tokens. Sized for 8 nodes of 8 H100s; not run on a GPU.
# A tensor group stays inside a node, and a ring spans two.
# Web pages alone leave such windows little context: see what `pretrain plan` says of your data.
extends: 8b
train:
  seq_len: 65536
  global_batch: 64
parallel:
  data: 4
  tensor: 4
  context: 4
validation:
  sequences: 8
