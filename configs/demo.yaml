# What `pretrain demo` trains. It also tests RoPE with YaRN, and lookups at 64K.
extends: recall
evaluation:
  lengths: [128, 2k]
