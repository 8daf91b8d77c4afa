"""Turn a SentencePiece model into a `Tokenizer` that gives SentencePiece's own ids.

transformers can do this too, but its ids change with its version and with the tokenizer's class.
"""

import contextlib
import re
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

_SPACE = "▁"
_NEVER = -1e4  # a score at which a piece such as <0x41> is not read from the text itself


def read_sentencepiece(path: Path) -> Any | None:
    """Parse a SentencePiece model. None for a text file, such as Llama 3's tokenizer.model."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    content = path.read_bytes()
    with contextlib.suppress(DecodeError):
        model = ModelProto.FromString(content)
        if model.pieces and model.HasField("normalizer_spec"):  # which comes last
            return model
    if content and b"\0" not in content:
        return None
    raise ValueError("it is not a whole SentencePiece model; fetch it again")


def to_tokenizer(model: Any, renamed: dict[int, str]) -> tuple[Tokenizer, dict[str, str]]:
    """The model as a `Tokenizer`, and its special tokens by role. `renamed` respells pieces."""
    spec, kinds = model.trainer_spec, model.SentencePiece
    names = [renamed.get(id_, x.piece) for id_, x in enumerate(model.pieces)]

    def scores(*wanted: int) -> dict[str, float]:
        pairs = zip(names, model.pieces, strict=True)
        return {name: x.score for name, x in pairs if x.type in wanted}

    normal, whole = scores(kinds.NORMAL), scores(kinds.USER_DEFINED)
    if spec.model_type not in (spec.BPE, spec.UNIGRAM) or spec.treat_whitespace_as_suffix:
        raise ValueError("only BPE and unigram models that put a space before a word can be read")
    if spec.model_type == spec.BPE:
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(normal, key=lambda piece: -normal[piece])
            for cut in range(1, len(piece))
            if piece[:cut] in normal and piece[cut:] in normal
        ]
        core: models.Model = models.BPE(
            {name: id_ for id_, name in enumerate(names)}, merges, unk_token=names[spec.unk_id],
            fuse_unk=True, byte_fallback=spec.byte_fallback, ignore_merges=bool(whole),
        )  # fmt: skip
    else:
        readable = normal | whole
        vocabulary = [(name, readable.get(name, _NEVER)) for name in names]
        core = models.Unigram(vocabulary, spec.unk_id, spec.byte_fallback)

    backend = Tokenizer(core)
    backend.normalizer = _normalizer(model.normalizer_spec)
    reserved = list(scores(kinds.UNKNOWN, kinds.CONTROL))
    cuts = list(map(re.escape, sorted(whole, key=len, reverse=True)))
    if whole or spec.model_type == spec.UNIGRAM:  # these would find `<s>` in their vocabulary
        cuts += _cuts_inside(reserved, normal | whole)
    if cuts:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(cuts)), "isolated")
    strip = decoders.Strip(" ", left=int(model.normalizer_spec.add_dummy_prefix))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), strip]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(reserved)
    ids = {role: getattr(spec, f"{role}_id") for role in ("unk", "bos", "eos", "pad")}
    return backend, {f"{role}_token": names[id_] for role, id_ in ids.items() if id_ >= 0}


def _cuts_inside(reserved: list[str], pieces: Iterable[str]) -> list[str]:
    """Patterns that cut each reserved name between two characters which no piece joins."""
    joined = {pair for piece in pieces for pair in pairwise(piece)}
    pairs = (next((x for x in pairwise(name) if x not in joined), None) for name in reserved)
    return sorted({f"(?<={re.escape(a)})(?={re.escape(b)})" for a, b in filter(None, pairs)})


def _normalizer(spec: Any) -> normalizers.Normalizer:
    steps: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if spec.add_dummy_prefix:
        steps.append(normalizers.Prepend(_SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
