"""Inputs for the attention tests, and the float64 results to hold backends to."""

import torch

from decay_attention import attention
from tests.kernels.interpreter import speed_up

speed_up()  # here, so that the ranks of a ring get it too

DIFFERENTIABLE = ("q", "k", "v", "rate", "exposure", "clock", "sinks")
WINDOWS = (1, 2, 16, 17, 63, 64, 65, 128, 129, 200, 10**30)  # around the edges of tiles
FAST = ("cpu", "triton")
DECAYS = {
    "none": (),
    "alibi": ("rate",),
    "gape": ("rate", "exposure"),
    "fox": ("rate", "clock"),
    "all": ("rate", "exposure", "clock"),
}


def make_inputs(
    n, *, m=None, batch=1, heads=2, kv_heads=1, d=16, decay="all", documents=0, padding=0.0,
    sinks=False, rate=0.1, dtype=torch.float32, seed=0,
):  # fmt: skip
    """Return `attention`'s arguments, with the output's gradient under "d_out"."""
    torch.manual_seed(seed)
    m = m or n
    gates = {
        "rate": rate * torch.rand(batch, heads, m) * (torch.rand(batch, heads, m) > 0.1),
        "exposure": torch.rand(batch, kv_heads, n) ** 3,
        "clock": 1e6 + (2 * torch.rand(batch, heads, n, dtype=torch.float64)).cumsum(-1),
    }
    inputs = {name: gates[name] for name in DECAYS[decay]}
    for name, shape in dict(
        q=(heads, m), k=(kv_heads, n), v=(kv_heads, n), d_out=(heads, m)
    ).items():
        inputs[name] = torch.randn(batch, *shape, d).to(dtype)
    if documents:
        inputs["doc_ids"] = (torch.rand(batch, n) < documents / n).cumsum(-1)
    if padding:
        inputs["key_mask"] = torch.rand(batch, n) > padding
        inputs["key_mask"][0, : int(n * padding)] = False
    if sinks:
        inputs["sinks"] = (1 + 2 * torch.randn(heads)).to(dtype)
    return inputs


def run(inputs, function=attention, **options):
    """Return the output and every gradient, on the CPU. Triton runs on a GPU if there is one."""
    on_gpu = options.get("backend") in ("triton", "flash") and torch.cuda.is_available()
    arguments = {name: x.detach().to("cuda" if on_gpu else x.device) for name, x in inputs.items()}
    d_out = arguments.pop("d_out")
    leaves = {name: arguments[name].requires_grad_() for name in DIFFERENTIABLE if name in inputs}
    out = function(**arguments, **options)
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
    results = {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}
    return {name: x.cpu() for name, x in results.items()}


def exact(inputs, **options):
    doubled = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    return run(doubled, backend="reference", **options)


def errors(results, expected):
    """Each result's greatest error, relative to the greatest expected value (or to 1)."""
    return {
        name: ((results[name] - x).abs().max() / x.abs().max().clamp(min=1)).item()
        for name, x in expected.items()
    }


def assert_matches(results, expected, limit=2e-5):
    found = errors(results, expected)
    assert all(error <= limit for error in found.values()), found
