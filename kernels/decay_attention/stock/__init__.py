"""Backends for blocks with no decay, on torch's and flash-attn's own kernels."""
