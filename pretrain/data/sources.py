"""Open a config's data sets, and check that they and the model share one tokenizer."""

import json
from pathlib import Path
from typing import NamedTuple

from data_prep.dataset import Dataset
from data_prep.tokenization.tokenizer import CHAT_TEMPLATE, SPLIT_IN_PLAIN_TEXT, tokenizes_alike
from pretrain.checkpoint.phases import stream_key
from pretrain.config.data import DataConfig
from pretrain.errors import UserError

from .max_length import DatasetUpTo


class Source(NamedTuple):
    name: str
    dataset: Dataset
    weight: float
    min_length: int
    packing: str = "concatenate"
    max_length: int | None = None  # `dataset` has already left longer documents out

    @property
    def stream(self) -> str:
        return stream_key(self.dataset.fingerprint, self.min_length, self.max_length)

    @property
    def is_packed(self) -> bool:
        """Whether best fit packs it. Concatenation would cut answers off from their prompts."""
        return self.packing == "best_fit" or self.dataset.has_answers


def open_sources(data: DataConfig) -> list[Source]:
    if not data.named_sources():
        raise UserError(
            "data.path is not set; run `pretrain prepare INPUT --out DIR`, then add data.path=DIR"
        )
    sources: list[Source] = []
    for name, settings in data.named_sources().items():
        if settings.inputs and not settings.is_prepared:
            raise UserError(
                f"{settings.path} is not prepared yet; `pretrain sweep` or `pretrain submit` with "
                "this config prepares its `inputs`, and then trains"
            )
        least, most = settings.min_length, settings.max_length
        dataset = DatasetUpTo(settings.path, most)
        source = Source(name, dataset, settings.weight, least, data.packing, most)
        _check_size(source)
        for other in sources:
            if other.stream == source.stream:
                raise UserError(
                    f"the sources {other.name} and {name} are the same documents; keep one, with "
                    "both weights added"
                )
        if sources:
            first = sources[0].dataset
            check_tokenizer(source, first.tokenizer_dir, first.bos_id, first.eos_id)
        sources.append(source)
    return sources


def check_tokenizer(source: Source, tokenizer_dir: Path, bos_id: int | None, eos_id: int) -> None:
    dataset = source.dataset
    files = (folder / "tokenizer.json" for folder in (dataset.tokenizer_dir, tokenizer_dir))
    same = tokenizes_alike(*(file.read_bytes() for file in files))
    if not same or (dataset.bos_id, dataset.eos_id) != (bos_id, eos_id):
        raise UserError(
            f"{dataset.path} was made by another tokenizer than {tokenizer_dir.parent}; "
            f"prepare it again with --tokenizer {tokenizer_dir}"
        )


def with_chat_template(tokenizer: dict[str, bytes], sources: list[Source]) -> dict[str, bytes]:
    """A tokenizer's files, with the first template that wrote any source's chats."""
    paths = (source.dataset.tokenizer_dir / CHAT_TEMPLATE for source in sources if source.weight)
    if not (path := next(filter(Path.exists, paths), None)):
        return tokenizer
    files, config = {CHAT_TEMPLATE: path.read_bytes()}, "tokenizer_config.json"
    if (settings := json.loads(tokenizer[config])).get(SPLIT_IN_PLAIN_TEXT):
        files[config] = json.dumps(settings | {"split_special_tokens": False}, indent=2).encode()
    return tokenizer | files


def validation_leak_notice(sources: list[Source]) -> str | None:
    """A warning if sources' validation shares differ, so that a shared text could leak."""

    def share(source: Source) -> float:
        return source.dataset.manifest.made_from.get("validation_share", 0)

    trained = min((x for x in sources if x.weight), key=share)
    scored = max((x for x in sources if x.dataset.count("validation")), key=share, default=trained)
    if share(scored) <= share(trained):
        return None
    return (
        f"warning: {scored.name} holds out {share(scored):g} of its documents and {trained.name} "
        f"{share(trained):g}, so a text that is in both may be validated on and trained on. "
        "Prepare all sources with one --validation-share."
    )


def _check_size(source: Source) -> None:
    dataset = source.dataset
    if not source.weight or dataset.tokens("train", source.min_length) >= 2:
        return
    if dataset.manifest.splits["train"].tokens < 2:
        raise UserError(f"{dataset.path} has no text to train on; prepare it from a larger corpus")
    if source.max_length:
        raise UserError(
            f"{dataset.path} has no document of {source.min_length:,} to {source.max_length:,} "
            f"tokens; widen the min_length and max_length of the source {source.name}, by the "
            "lengths that `pretrain inspect` shows"
        )
    raise UserError(
        f"{dataset.path} has no document of {source.min_length:,} tokens; lower its min_length"
    )
