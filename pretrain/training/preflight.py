"""Check everything that can be checked before training, and gather what the ranks need."""

import dataclasses
import functools
from typing import NamedTuple

import torch

from decay_attention import choose_backend
from pretrain.checkpoint.format import Checkpoint, CheckpointMetadata
from pretrain.checkpoint.manifest import TOKENIZER
from pretrain.checkpoint.phases import Phase
from pretrain.checkpoint.restoring import find_resume
from pretrain.config import Config
from pretrain.config.steering import NO_STEERING, Steering
from pretrain.config.training import TrainConfig
from pretrain.data.batches import Mix
from pretrain.data.repeats import check_repeats, with_own_shuffles
from pretrain.data.sources import Source, check_tokenizer, open_sources, with_chat_template
from pretrain.errors import UserError
from pretrain.evaluation.live.checks import check_evaluation
from pretrain.model.architecture import Architecture
from pretrain.model.encoding_trial import check_sharding, try_parts
from pretrain.model.from_config import architecture_from
from pretrain.model.user_code import UserCode, load_user_code
from pretrain.parallel.layout import check_layout
from pretrain.runs import init_from, resuming
from pretrain.runs.folder import check_fresh_start, check_run_folder
from pretrain.runs.rewinding import rewind_target
from pretrain.tracking.choosing import training_destinations

from .fitting import filling_gpu, with_dtype
from .sizes import ModelSizes


class RunSpec(NamedTuple):
    """A config that has passed its checks, with all that it names opened."""

    config: Config
    sources: list[Source]
    mix: Mix
    user_code: UserCode
    backend: str
    metadata: CheckpointMetadata  # as this job begins; its checkpoints update it
    tokenizer: dict[str, bytes]  # its files, since their folder may be deleted during the run
    resume: Checkpoint | None  # the newest that opens and can be resumed, or that of a rewind
    parent: Checkpoint | None  # `init_from`, unless the run resumes
    steering: Steering
    rewinds: bool  # not if it only repeats the start that did
    repeats: list[str]  # why documents may come again early, if this start begins a phase

    @property
    def architecture(self) -> Architecture:
        return self.metadata.architecture

    @property
    def last_step(self) -> int:
        return self.config.train.last_step

    @property
    def phase(self) -> Phase:
        """The phase that this job trains in. It never trains in more than one."""
        return self.metadata.phases[-1]

    @property
    def is_changed(self) -> bool:
        return bool(self.resume and self.phase.steps_before == self.resume.step)

    @property
    def schedule(self) -> TrainConfig:
        """`config.train`, with the warm-up that the run has."""
        return self.config.train.model_copy(update={"warmup_steps": self.metadata.warmup_steps})

    def filling_gpu(self, gpu_bytes: float) -> "RunSpec":
        """This spec, with a default micro-batch that fills a GPU with so much memory."""
        model = ModelSizes(self.config, self.architecture, self.user_code.classes)
        return self._replace(config=filling_gpu(self.config, model, gpu_bytes))

    @property
    def unsaved_length_scale(self) -> str | None:
        """A notice, if the scale or the cutoff is new, and no step is left in which to save it."""
        if self.resume is None or self.resume.step < self.last_step:
            return None
        return init_from.unsaved_length_scale(self.architecture, self.resume)


def check_config(config: Config, for_gpu: bool | None = None) -> tuple[UserCode, str]:
    """The checks that need no data. Return the user's own classes, and the attention backend."""
    config = with_dtype(config, for_gpu)
    check_layout(config)
    training_destinations(config)
    user = load_user_code(config.model)
    sizes = architecture_from(config, 1)
    decays = try_parts(config, sizes, user.classes)
    check_sharding(config, sizes, user.classes)
    if config.evaluation.every and (obstacle := export_obstacle(config, user)):
        raise UserError(f"{obstacle}; or, to train it as it is, remove evaluation.every")
    if for_gpu and not torch.cuda.is_available():  # a login node cannot tell
        return user, config.attention.backend
    device = "cuda" if torch.cuda.is_available() and for_gpu is not False else "cpu"
    return user, attention_backend(config, sizes, decays, torch.device(device))


def export_obstacle(config: Config, user: UserCode) -> str | None:
    """Why no export of this model could pass its check, if a class of the user's is to blame."""
    for key in user.classes:
        from pretrain.hf.exporting.trial import NEEDED_TO_EXPORT, try_rules  # imports transformers

        for _, text, remedy in try_rules(config, user, key, NEEDED_TO_EXPORT):
            if remedy:
                return (
                    f"model.{key}: {text}, so this model can never be exported, evaluated or used "
                    f"to generate. To mend it, {remedy}"
                )
    return None


def attention_backend(
    config: Config, sizes: Architecture, decays: list[bool], device: torch.device
) -> str:
    """Name the backend that attention will use.

    `decays` is by layer. If layers get different backends, their names are joined by `+`.
    """
    shape = (0, 1, 1, config.model.head_size or 0)
    q = torch.empty(shape, dtype=getattr(torch, config.train.dtype), device=device)
    choose = functools.partial(
        choose_backend, q, backend=config.attention.backend,
        sinks=config.model.sinks, packed=True, bounded=True,
    )  # fmt: skip
    try:
        kinds = {(decay, bool(sizes.window(layer))) for layer, decay in enumerate(decays)}
        return "+".join(sorted({choose(decay=decay, windowed=x) for decay, x in kinds}))
    except ValueError as error:
        raise UserError(f"attention.backend: {error}") from None


def preflight(
    config: Config, for_gpu: bool | None = None, steering: Steering = NO_STEERING
) -> RunSpec:
    """Check the config, and open all that it names. It writes nothing.

    Raises `UserError` or `DataError`.
    """
    config = with_dtype(config, for_gpu)
    user, backend = check_config(config, for_gpu)
    check_run_folder(config.run_dir)
    sources = open_sources(config.data)
    target = rewind_target(config, steering.rewind)
    resume = target or find_resume(config.run_dir)
    if not resume:
        check_fresh_start(config.run_dir)
    parent = init_from.find_parent(config) if config.init_from and not resume else None
    before, first = resume or parent, sources[0].dataset
    tokenizer_dir = before.path / TOKENIZER if before else first.tokenizer_dir
    vocab_size = before.architecture.vocab_size if before else first.vocab_size
    architecture = architecture_from(config, vocab_size)
    if before:
        architecture = init_from.continued_from(config, architecture, before)

    fingerprints = {source.name: source.dataset.fingerprint for source in sources}
    inherited = parent.positions if parent and config.init.data_position else {}
    phases, is_changed = [Phase.first(config.record(), fingerprints, inherited)], False
    if resume:
        resuming.check_resume(config, architecture, user, resume)
        phases = resuming.next_phases(config, phases[0], resume, steering.change)
        is_changed = len(phases) > len(resume.phases)
    is_new_phase = bool(parent or is_changed)
    if before and is_new_phase:
        check_tokenizer(sources[0], tokenizer_dir, before.bos_id, before.eos_id)
        origin = with_own_shuffles(config, sources, phases[-1].origin)
        phases[-1] = dataclasses.replace(phases[-1], origin=origin)
    if parent:
        init_from.check_parent(config, architecture, user, parent)
    metadata = CheckpointMetadata(
        architecture,
        config.record(),
        first.bos_id,
        first.eos_id,
        warmup_steps=resuming.warmup_steps(config, resume),
        unpenalised_steps=resuming.unpenalised_steps(config, resume),
        # Other batches have other norms.
        recent_norms=resume.recent_norms if resume and not is_changed else [],
        spikes_in_a_row=resume.spikes_in_a_row if resume else 0,
        first_seq_len=before.first_seq_len if before else config.train.seq_len,
        phases=phases,
    )
    mix = Mix(sources, config.train.seq_len, config.seed, phases[-1].origin)
    repeats = check_repeats(config, mix, before.phases) if before and is_new_phase else []
    tokenizer = {file.name: file.read_bytes() for file in tokenizer_dir.iterdir()}
    tokenizer = with_chat_template(tokenizer, sources)
    check_evaluation(config, tokenizer, runs_here=for_gpu is None)
    return RunSpec(
        config, sources, mix, user, backend, metadata, tokenizer, resume, parent,
        steering, rewinds=target is not None, repeats=repeats,
    )  # fmt: skip
