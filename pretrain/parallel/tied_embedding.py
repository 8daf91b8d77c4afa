"""One embedding for the first and the last stage of a pipeline."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from pretrain.parallel import patches


class TiedEmbedding:
    """Keeps the last stage's copy of the embedding equal to the first's, which is trained."""

    def __init__(self, weight: nn.Parameter, is_copy: bool) -> None:
        self.weight, self.is_copy = weight, is_copy
        self.group = parallel_state.get_embedding_group()
        if is_copy and weight.requires_grad:
            self.gradient = torch.zeros_like(weight, dtype=torch.float32)
            weight.register_post_accumulate_grad_hook(self._accumulate)

    def collect_gradient(self) -> None:
        gradient = self.gradient if self.is_copy else patches.float32_gradient(self.weight)
        dist.reduce(gradient, group=self.group, group_dst=0)
        if self.is_copy:
            gradient.zero_()

    def share_weight(self) -> None:
        dist.broadcast(self.weight.detach(), group=self.group, group_src=0)

    def _accumulate(self, weight: Tensor) -> None:
        assert weight.grad is not None
        self.gradient += weight.grad
        weight.grad = None
