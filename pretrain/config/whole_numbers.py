"""Whole numbers as people type them: `1e3` for any, and `64k` where its meaning is plain."""

import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

_TYPED = re.compile(r"(\d[\d_]{0,39}(?:\.\d{0,40})?|\.\d{1,40})(?:e([+-]?\d{1,3})| ?([km]))", re.A)
_POWERS = {"k": 1, "m": 2}
_LARGEST = 10**30  # products of a few still fit a float


def whole_number(k: int | None = None, advice: str = "") -> BeforeValidator:
    """A validator of typed numbers. The suffix `k` multiplies by `k`, and `m` by its square."""

    def read(value: Any) -> Any:
        match = _TYPED.fullmatch(value.strip().lower()) if isinstance(value, str) else None
        if not match:
            return value
        number, power = Fraction(match[1].replace("_", "")), _POWERS.get(match[3], 0)
        if power and not k:
            low, high = (round(number * base**power) for base in (1000, 1024))
            raise ValueError(f"could mean {low} or {high}; write the number out{advice}")
        number *= Fraction(10) ** int(match[2] or 0) * (k or 1) ** power
        if number.denominator > 1:
            unit = f" (k is {k:,} here)" if power else ""
            raise ValueError(f"should be a whole number{unit}")
        if number >= _LARGEST:  # here, so that the error shows what was typed
            raise ValueError(f"should be less than {_LARGEST:.0e}")
        return int(number)

    return BeforeValidator(read)


_Bounded = Annotated[int, Field(lt=_LARGEST)]
Whole = Annotated[_Bounded, whole_number()]
Tokens = Annotated[_Bounded, whole_number(1024)]
Steps = Annotated[_Bounded, whole_number(1000)]
Sequences = Annotated[_Bounded, whole_number(advice=", in sequences and not in tokens")]
