import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from pretrain.model import loss
from tests.ranks import on_ranks

pytestmark = pytest.mark.quick


def sharded_loss(hidden, weight, targets, vocab_size, z):
    loss.CHUNK_LOGITS["cpu"] = 1
    own = weight.chunk(dist.get_world_size())[dist.get_rank()].clone().requires_grad_()
    with torch.profiler.profile(record_shapes=True) as profile:
        total, parts = loss.summed_cross_entropy(
            hidden.requires_grad_(), own, targets, vocab_size, dist.group.WORLD, z_loss=z
        )
        (0.5 * total).backward()
    shapes = {tuple(shape) for event in profile.events() for shape in event.input_shapes}
    assert (234, len(own)) in shapes
    assert (len(hidden), len(own)) not in shapes
    assert total == parts.sum()
    return parts, hidden.grad, own.grad


@pytest.mark.parametrize(
    ("vocab_size", "z"), [(96, 0), (70, 0.05), (40, 0)], ids=["no padding", "some", "a whole rank"]
)
def test_chunked_parallel_loss_matches_float64(vocab_size, z):
    torch.manual_seed(0)
    hidden, weight, targets = (
        torch.randn(700, 8),
        torch.randn(96, 8),
        torch.randint(vocab_size, (700,)),
    )
    targets[::3] = loss.IGNORED
    totals, d_hidden, d_weight = zip(
        *on_ranks(3, sharded_loss, hidden, weight, targets, vocab_size, z), strict=True
    )

    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    logits = hidden @ weight[:vocab_size].T
    entropy = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
    z_loss = z * logits.logsumexp(1)[targets >= 0].square().sum()
    (0.5 * (entropy + z_loss)).backward()
    for parts in totals:
        assert parts.tolist() == pytest.approx([entropy.item(), z_loss.item()], rel=1e-6)
    torch.testing.assert_close(sum(d_hidden), hidden.grad.float())
    torch.testing.assert_close(torch.cat(d_weight), weight.grad.float())


class ScalarsAsOnCuda(TorchDispatchMode):
    """CUDA casts a factor of no dimensions to the product's dtype, where the CPU does not."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket is torch.ops.aten.mul and all(map(torch.is_tensor, args)):
            args = [x.to(torch.result_type(*args)) for x in args]
        return function(*args, **kwargs or {})


def gradients_at_scales(scale):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(n, 8).bfloat16().requires_grad_() for n in (500, 64))
    total, _ = loss.summed_cross_entropy(
        hidden, weight, torch.randint(64, (500,)), 64, dist.group.WORLD
    )
    with ScalarsAsOnCuda():
        return [torch.autograd.grad(x * total, hidden, retain_graph=True)[0] for x in (1, scale)]


def test_the_scale_is_not_rounded_to_bfloat16():
    scale = 1 / 1021  # which bfloat16 misses by 0.3%
    ((unscaled, scaled),) = on_ranks(1, gradients_at_scales, scale)
    assert torch.equal(scaled, (unscaled.float() * scale).bfloat16())


@pytest.mark.parametrize("tokens", [100, 8192, 9000, 65_536])
@pytest.mark.parametrize("rows", [12_608, 50_304, 151_936])
def test_no_chunk_is_short_or_much_too_large(tokens, rows):
    sizes = [len(x) for x in torch.empty(tokens).split(loss.chunk_tokens(tokens, rows, "cuda"))]
    assert min(sizes) >= 0.99 * max(sizes)
    assert max(sizes) * rows <= 2 * loss.CHUNK_LOGITS["cuda"]
