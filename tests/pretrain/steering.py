"""Start one run again and again, within one launch of its ranks."""

import contextlib
import io

import torch.distributed as dist

from pretrain.config.steering import Steering
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import disturb_first_weights, small_config
from tests.ranks import on_ranks

QUICK = ("train.seq_len=32", "model.layers=1", "validation.sequences=0", "checkpoint.keep=99")


class Run:
    def __init__(self, data, folder, *keys):
        self.data, self.folder, self.keys = data, folder, (*QUICK, *keys)

    def config(self, *keys):
        return small_config(self.data, self.folder, *self.keys, *keys)

    def spec(self, *keys, **flags):
        return preflight(self.config(*keys), steering=Steering(**flags))

    def train(self, *keys, **flags):
        return train(self.config(*keys), **flags)


def train(config, **flags):
    """On a rank. Return what it printed."""
    from pretrain.training.rank import run_rank

    with contextlib.redirect_stderr(log := io.StringIO()):
        run_rank(config, on_failure=print, steering=Steering(**flags))
    dist.barrier()
    return log.getvalue()


def launch(ranks, story, *arguments):
    return on_ranks(ranks, _tell, story, arguments)[0]


def _tell(story, arguments):
    disturb_first_weights()
    return story(*arguments)
