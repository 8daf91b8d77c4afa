"""The base class and the value types of every config section, and how their errors are worded."""

import os
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, WrapValidator

from .whole_numbers import Steps, Tokens, Whole

Count = Annotated[Whole, Field(ge=1)]
Natural = Annotated[Whole, Field(ge=0)]
StepCount = Annotated[Steps, Field(ge=1)]
StepsOrZero = Annotated[Steps, Field(ge=0)]
TokensOrZero = Annotated[Tokens, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
BelowOne = Annotated[float, Field(ge=0, lt=1)]
AbsolutePath = Annotated[
    Path, AfterValidator(lambda path: Path(os.path.expanduser(path)).absolute())
]


def bool_or(word: str) -> WrapValidator:
    """A validator of `bool

    Literal[word]` with one error, where pydantic would give two.
    """

    def validate(value: Any, handler: Any) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"should be true, false or {word}") from None

    return WrapValidator(validate)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    def size_violation(self) -> tuple[str, str] | None:
        """A key and a message, if a size is too large to be meant. Stored configs skip this."""
        return None


class Invalid(NamedTuple):
    """The first thing that pydantic found wrong."""

    key: str  # dotted; that of a section, or empty, if several keys disagree
    value: Any
    problem: str  # such as "should be a valid integer"
    is_missing: bool

    @classmethod
    def of(cls, error: ValidationError) -> "Invalid":
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        return cls(key, first["input"], problem, first["type"] == "missing")

    def __str__(self) -> str:
        if self.is_missing:
            return f"{self.key} is not set; add it"
        if isinstance(self.value, dict):  # a section's own check, which names its keys
            return self.problem
        if repr(self.value) in self.problem:
            return f"{self.key}: {self.problem}"
        return f"{self.key} is {self.value!r}, but {self.problem}"
