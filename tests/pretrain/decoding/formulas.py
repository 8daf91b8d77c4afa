"""A Llama with every encoding, and PCD, written out: float64, no cache, none of our code."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import conv1d, logsigmoid, pad, silu, softplus

from tests.pretrain.decoding.tiny import BASE, SPAN


class Pass(NamedTuple):
    logits: torch.Tensor  # [tokens, vocabulary]
    states: list  # after 0, 1, ... layers
    attention: list  # each layer's [heads, tokens, tokens]
    gates: list  # each layer's penalised rate, and exposure × tick, as [heads, tokens]


def frequencies(base, d):
    return torch.tensor([base ** (-2 * (j - 1) / d) for j in range(1, d // 2 + 1)], dtype=float)


def over_rotated(theta, alpha=0.2, ratio=1e-4):
    d, result = 2 * len(theta), []
    for j, standard in enumerate(theta.tolist(), 1):
        transition = 2 - math.exp(alpha * j / (d / 2))
        smaller_base = standard * ratio ** (-2 * (j - 1) / d)
        result.append(transition * standard + (1 - transition) * smaller_base)
    return torch.tensor(result, dtype=theta.dtype)


def contrasted(standard, local, beta=2.5, gamma=30):
    rank = (standard[..., None, :] > standard[..., None]).sum(-1)
    return torch.where(rank < gamma, (1 + beta) * standard - beta * local, -math.inf)


def pcd(model, tokens, alpha=0.2, beta=2.5, ratio=1e-4, gamma=30, rate_factor=2, gate_floor=1):
    if "rope" in getattr(model.config, "encoding", "rope"):
        local = forward(model, tokens, change=lambda theta: over_rotated(theta, alpha, ratio))
    else:
        local = forward(model, tokens, rate_factor=rate_factor, gate_floor=gate_floor)
    return contrasted(forward(model, tokens).logits, local.logits, beta, gamma)


def forward(model, tokens, change=None, rate_factor=1, gate_floor=0, divisors=None, weights=None):
    """`divisors(layer, q, k)` gives what each head divides its positions by."""
    config, gates = model.config, []
    weights = weights or {k: v.double() for k, v in model.state_dict().items()}
    names = getattr(config, "layer_encodings", None) or [getattr(config, "encoding", "rope")]
    windows, d = getattr(config, "layer_windows", None) or [0], config.head_dim

    def norm(x, gain):
        return x / (x.square().mean(-1, keepdim=True) + config.rms_norm_eps).sqrt() * gain

    x = weights["model.embed_tokens.weight"][tokens]
    position, states, attention = torch.arange(len(tokens), dtype=float), [], []
    for layer in range(config.num_hidden_layers):
        states.append(x)
        encoding, window = names[layer % len(names)], windows[layer % len(windows)] or math.inf
        theta = frequencies(BASE, d) * ("rope" in encoding)
        if "p-rope" in encoding:
            theta[d // 2 * 3 // 4 :] = 0
        theta = change(theta) if change else theta
        w = {name.removeprefix(f"model.layers.{layer}."): v for name, v in weights.items()}
        h = norm(x, w["input_layernorm.weight"])
        q, k, v = (
            (h @ w[f"self_attn.{name}_proj.weight"].T).view(len(x), -1, d).transpose(0, 1)
            for name in "qkv"
        )
        q, k, v = mixed(config, w, h, q, k, v)
        k, v = (y.repeat_interleave(len(q) // len(y), 0) for y in (k, v))
        angles = position[:, None] * theta / (divisors(layer, q, k) if divisors else 1)
        turn = torch.polar(torch.ones_like(angles), angles)
        q_turned, k_turned = (torch.complex(*y.chunk(2, -1)) * turn for y in (q, k))
        scores = (q_turned @ k_turned.conj().mT).real / math.sqrt(d)
        distance = position[:, None] - position
        visible = (distance >= 0) & (distance < window)
        rate, exposure, tick, penalised = decay(encoding, w, h, q, k, gate_floor)
        exposure = exposure * (position >= getattr(config, "protected", 0))
        gates.append((penalised, exposure * tick))
        rate, clock = rate * rate_factor, tick.cumsum(1)
        if "qdecay" in encoding and getattr(config, "cutoff", 0) and not gate_floor:
            seen, length = position + 1, config.trained_length
            rate = rate * ((seen <= length) | (rate * clock / seen * length >= config.cutoff))
        fading = rate[:, :, None] * exposure[:, None] * (clock[:, :, None] - clock[:, None])
        scores = scores * length_scale(config, fading, visible, distance)[..., None] - fading
        sinks = w.get("self_attn.sinks", torch.full((len(q),), -math.inf))[:, None, None]
        scores = torch.cat([scores.where(visible, -math.inf), sinks.expand(-1, len(x), 1)], -1)
        attention.append(scores.softmax(-1)[..., :-1])
        out = (attention[-1] @ v).transpose(0, 1)
        if "self_attn.output_gate.weight" in w:
            z = h @ w["self_attn.output_gate.weight"].T + w["self_attn.output_gate.bias"]
            out = out * z.sigmoid()[..., None]
        x = x + out.flatten(1) @ w["self_attn.o_proj.weight"].T
        h = norm(x, w["post_attention_layernorm.weight"])
        h = silu(h @ w["mlp.gate_proj.weight"].T) * (h @ w["mlp.up_proj.weight"].T)
        x = x + h @ w["mlp.down_proj.weight"].T
    logits = norm(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T
    return Pass(logits, states, attention, gates)


def mixed(config, w, h, q, k, v):
    """All are [heads, tokens, size]."""
    kind, prefix = getattr(config, "local_mixing", "none"), "self_attn.local_mixing."

    def shifted(y, name):
        z = (h @ w[f"{prefix}{name}_gate.weight"].T + w[f"{prefix}{name}_gate.bias"]).T[..., None]
        share = z.tanh() if config.local_mixing_options.get("identity") else z.sigmoid()
        return (1 - share) * y + share * torch.cat([0 * y[:, :1], y[:, :-1]], 1)

    def convolved(y, name):
        channels, taps = y.mT.flatten(0, 1), w[f"{prefix}{name}_taps"].flip(0).flatten(1).T
        added = conv1d(pad(channels, (3, 0)), taps[:, None], groups=len(taps))
        return y + added.unflatten(0, (len(y), -1)).mT

    if kind == "kv_shift":
        return q, shifted(k, "key"), shifted(v, "value")
    return map(convolved, (q, k, v), "qkv") if kind == "conv" else (q, k, v)


def length_scale(config, fading, visible, distance):
    """By counting: the keys in effect, over those among the trained length's nearest."""
    kind = getattr(config, "length_scale", "none")
    if kind == "none":
        return torch.ones(())
    keys = (-fading * (kind == "reach")).where(visible, -math.inf).exp()
    near = keys * (distance < config.trained_length)
    return 1 + (keys.sum(-1) / near.sum(-1)).log() / math.log(config.trained_length)


def decay(encoding, w, h, q, k, gate_floor):
    """The rate, the exposure, the tick, and the rate as penalised; each [heads, tokens]."""
    heads, n = q.shape[:2]

    def gate(name, x):
        weight, bias = (w[f"self_attn.encoding.{name}.{part}"] for part in ("weight", "bias"))
        weight, bias = (y.repeat_interleave(heads // len(y), 0) for y in (weight, bias))
        return (x * weight[:, None]).sum(-1) + bias[:, None]

    rate, exposure = torch.zeros(heads, n, dtype=float), torch.ones(heads, n, dtype=float)
    tick = torch.ones_like(rate)
    if "alibi" in encoding or ("qdecay" in encoding and "fox" not in encoding):
        rate += 2 ** (-8 * torch.arange(1, heads + 1)[:, None] / heads)
    if "fox" in encoding:
        rate += 1
        tick = -logsigmoid(gate("decay." * encoding.count("+") + "forget", h))
    if "qdecay" in encoding:
        linear = rate * (1 + gate("gate", h))
        rate = torch.maximum(linear, rate * gate_floor)
        return rate, exposure, tick, linear + (rate - linear).detach()
    if "gape" in encoding:
        rate = (
            softplus(w["self_attn.encoding.strength"])[:, None] * softplus(gate("gate", q)) / SPAN
        )
        exposure = 1 - gate("landmark", k).sigmoid()
    return rate, exposure, tick, rate
