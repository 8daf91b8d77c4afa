"""Copy a trainer's weights and optimizer state to a checkpoint, and back, in any layout.

Each rank handles only the pieces that it holds, so nothing is gathered.
"""

import dataclasses
import functools
import math

import torch
from torch import Tensor

from decay_attention import zigzag_positions
from pretrain.checkpoint.format import Checkpoint, Probe
from pretrain.checkpoint.pieces import Piece
from pretrain.checkpoint.restoring import load_newest
from pretrain.checkpoint.saving import Snapshot
from pretrain.data.batches import MicroBatch
from pretrain.errors import UserError
from pretrain.parallel import patches
from pretrain.parallel.world import Channel, all_reduce_sums
from pretrain.runs.init_from import stored_name

from .held import held_pieces
from .trainer import Trainer

_PROBE_TOKENS, _PROBE_IDS = 64, 256


def take_snapshot(trainer: Trainer) -> Snapshot:
    """Copy this rank's share of a checkpoint to the CPU. All ranks call this."""
    spec, config = trainer.spec, trainer.spec.config
    every = config.checkpoint.milestone_every
    metadata = dataclasses.replace(
        spec.metadata,
        step=trainer.step,
        optimizer_steps=trainer.optimizer_steps,
        milestone=bool(every and trainer.step % every == 0),
        recent_norms=list(trainer.spikes.norms),
        spikes_in_a_row=trainer.spikes.in_a_row,
        positions=spec.mix.positions(spec.phase.sequences(trainer.step).stop),
    )
    sources = spec.user_code.sources
    return Snapshot(metadata, probe(trainer), copy_pieces(trainer), spec.tokenizer, sources)


def restore(trainer: Trainer, channel: Channel) -> None:
    """Load the run's newest sound checkpoint, or else `init_from`. All ranks call this."""
    spec = trainer.spec
    if spec.resume and spec.rewinds:  # if that one is damaged, no other will do
        with channel.sharing_errors():
            _load(trainer, spec.resume, with_optimizer=True)
        trainer.step = spec.resume.step
    elif spec.resume:
        load = functools.partial(_load, trainer, with_optimizer=True)
        trainer.step = load_newest(spec.config.run_dir, load, channel).step
    elif spec.parent:
        with channel.sharing_errors():
            _load(trainer, spec.parent, spec.config.init.optimizer)
    else:
        return
    trainer.forward_backward.spread_master_weights()


@torch.no_grad()
def _load(trainer: Trainer, checkpoint: Checkpoint, with_optimizer: bool) -> None:
    """Read a checkpoint into the trainer. What it lacks, such as a new gate, stays as it is."""
    if with_optimizer and checkpoint.optimizer_states() != trainer.optimizer.all_states:
        raise UserError(
            f"{checkpoint.path} holds the state of another optimizer; to keep only its weights, "
            "give it as init_from of a new run, with init.optimizer=false"
        )
    trainer.optimizer_steps = steps = checkpoint.optimizer_steps if with_optimizer else 0
    patches.create_optimizer_state(trainer.engine, steps)
    for piece, target in held_pieces(trainer.engine, trainer.shards, trainer.optimizer):
        name = stored_name(piece.shard.name, checkpoint)
        if (with_optimizer or piece.state == "weight") and checkpoint.has(name, piece.state):
            stored = piece._replace(shard=piece.shard._replace(name=name))
            target.copy_(checkpoint.read_piece(stored))


def copy_pieces(trainer: Trainer) -> list[tuple[Piece, Tensor]]:
    """Copy this rank's pieces to the CPU, such that all ranks together have each value once."""
    replicated = set()
    if trainer.spec.config.zero_stage < 3:
        replicated = {part for x, parts in trainer.shards if not x.requires_grad for part in parts}
    copies = []
    for piece, values in held_pieces(trainer.engine, trainer.shards, trainer.optimizer):
        if piece.shard.dim is None and trainer.model.tensor_group.rank() > 0:
            continue
        if piece.shard in replicated:
            rank, ranks = trainer.replicas.rank(), trainer.replicas.size()
            start, stop = (piece.length * n // ranks for n in (rank, rank + 1))
            piece, values = piece._replace(offset=start, length=stop - start), values[start:stop]
        if piece.length:
            # From a GPU, this takes pinned memory, which torch keeps for the next save.
            copies.append((piece, values.to("cpu", non_blocking=True, copy=True)))
    if trainer.device.type == "cuda":
        torch.cuda.synchronize(trainer.device)
    return copies


def probe(trainer: Trainer) -> Probe:
    """Compute the logits of a fixed sequence, to check exports against. All ranks call this."""
    parallel, vocab_size = trainer.spec.config.parallel, trainer.spec.architecture.vocab_size
    multiple = 2 * parallel.context * parallel.tensor
    length, generator = math.ceil(_PROBE_TOKENS / multiple) * multiple, torch.Generator()
    tokens = torch.randint(vocab_size, (length,), generator=generator.manual_seed(0))
    ids = torch.linspace(0, vocab_size - 1, min(_PROBE_IDS, vocab_size)).round().long()

    own = zigzag_positions(length, trainer.ring.rank(), trainer.ring.size(), trainer.device)[None]
    shard = tokens.to(trainer.device)[own]
    with torch.compiler.set_stance("force_eager"):  # it is not worth compiling for this shape
        found = trainer.forward_backward.evaluate(
            [MicroBatch(shard, shard, 0 * own, own, own >= 0)], logits=True
        )
    logits = torch.zeros(length, len(ids), device=trainer.device)
    if found and trainer.data_rank == 0:
        rows = found[0].shape[-1]
        columns = ids.to(trainer.device) - trainer.model.tensor_group.rank() * rows
        here = (columns >= 0) & (columns < rows)
        logits[own[0]] = found[0][:, 0, columns.where(here, 0)].where(here, 0)
    return Probe(tokens, ids, all_reduce_sums({"logits": logits})["logits"].float())
