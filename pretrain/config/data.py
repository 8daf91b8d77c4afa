"""The `data` section of the config."""

import contextlib
import functools
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    TypeAdapter,
    ValidationInfo,
    model_serializer,
    model_validator,
)

from data_prep.shards.manifest import MANIFEST

from .section import AbsolutePath, BelowOne, NonNegative, Section, TokensOrZero
from .whole_numbers import Steps, Tokens

_STEP = TypeAdapter(Steps)


@functools.cache  # it is called at every step
def _step_range(text: str) -> range:
    with contextlib.suppress(ValueError):
        ends = [_STEP.validate_python(end) for end in text.split("-")]
        if len(ends) <= 2 and ends[0] <= ends[-1]:
            return range(ends[0], ends[-1] + 1)
    raise ValueError("should be a step, or a range of them such as 120-125")


StepRange = Annotated[str, AfterValidator(lambda text: _step_range(text) and text)]


def _not_below_min_length(most: int | None, info: ValidationInfo) -> int | None:
    if most is not None and most < (least := info.data.get("min_length", 0)):
        raise ValueError(f"is below min_length, {least:,}, which leaves no document; raise it")
    return most


_MaxLength = Annotated[Annotated[Tokens, Field(ge=1)] | None, AfterValidator(_not_below_min_length)]


class SourceConfig(Section):
    path: AbsolutePath
    """A folder written by `pretrain prepare`."""
    weight: NonNegative = 1.0
    """Its share of the sequences, relative to the others'. At 0 it is only validated on."""
    min_length: TokensOrZero = 0
    """Leave out its documents with fewer tokens than this."""
    max_length: _MaxLength = None
    """Leave out its documents with more tokens than this."""
    inputs: list[str] = []
    """Raw corpora that `submit` and `sweep` prepare into its `path`."""
    text_key: str = "text"
    """The field of `inputs` that holds the text."""

    @model_serializer(mode="wrap")
    def _without_unset_limit(self, dump: Any) -> dict[str, Any]:
        """Stored runs lack the key, and must not seem to have other settings than new ones."""
        return {key: x for key, x in dump(self).items() if (key, x) != ("max_length", None)}

    @property
    def is_prepared(self) -> bool:
        return (self.path / MANIFEST).exists()


class DataConfig(Section):
    path: AbsolutePath | None = None
    """A folder written by `pretrain prepare`. Give this or `data.sources`."""
    min_length: TokensOrZero = 0
    """Leave out the documents of `data.path` with fewer tokens than this."""
    max_length: _MaxLength = None
    """Leave out the documents of `data.path` with more tokens than this."""
    inputs: list[str] = []
    """Raw corpora that `submit` and `sweep` prepare into `data.path`."""
    text_key: str = "text"
    """The field of `data.inputs` that holds the text."""
    sources: dict[str, SourceConfig] = {}
    packing: Literal["concatenate", "best_fit"] = "concatenate"
    """How plain text fills a training sequence. `best_fit` pads, and cuts no document that fits."""
    tokenizer: str = "bytes"
    """For preparing any `inputs`, as `--tokenizer`. With `init_from`, that one's is used."""
    validation_share: BelowOne = 0.01
    """For preparing any `inputs`, as `--validation-share`."""
    skip_bad: bool = False
    """For preparing any `inputs`, as `--skip-bad`."""
    deduplicate: bool = False
    """For preparing any `inputs`, as `--deduplicate`."""
    allow_repeats: bool = False
    """Let `--change` or `init_from` restart or replace a source, so that documents come again."""
    skip_batches: list[StepRange] = []
    """Steps that pass over their batch and change nothing, as in `[17, 120-125]`."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        for name in self.sources:
            if not re.fullmatch(r"[\w-]+", name):  # it becomes part of a metric's name
                raise ValueError(f"name the source {name!r} with letters, digits, _ and - only")
        if self.sources:
            for name in ("path", "min_length", "max_length", "inputs", "text_key"):
                if getattr(self, name) != DataConfig.model_fields[name].default:
                    raise ValueError(
                        f"data.{name} is for a single source; beside data.sources, "
                        f"write data.sources.NAME.{name}"
                    )
            if not any(source.weight for source in self.sources.values()):
                raise ValueError("every source has weight 0; give one a greater weight")
        return self

    def named_sources(self) -> dict[str, SourceConfig]:
        """`data.sources` by name, or `data.path` as the one source `data`."""
        if self.path is None:
            return dict(sorted(self.sources.items()))
        return {"data": SourceConfig(**self.model_dump(include=set(SourceConfig.model_fields)))}

    def skips(self, step: int) -> bool:
        return any(step in _step_range(text) for text in self.skip_batches)

    def first_other_skip(self, other: "DataConfig") -> int | None:
        """The first step that only one of the two skips."""
        ranges = map(_step_range, self.skip_batches + other.skip_batches)
        edges = {max(1, edge) for steps in ranges for edge in (steps.start, steps.stop)}
        return next((step for step in sorted(edges) if self.skips(step) != other.skips(step)), None)
