"""What one start asks of a run, beside its settings."""

from pydantic import BaseModel

from .section import StepsOrZero


class Steering(BaseModel, frozen=True):
    """The flags `--change` and `--rewind`. They are not keys, so no stored config repeats them."""

    change: bool = False
    """Allow another batch size, mix or length."""
    rewind: StepsOrZero | None = None
    """Go on from this kept step."""

    def flags(self) -> list[str]:
        return ["--change"] * self.change + [f"--rewind={self.rewind}"] * (self.rewind is not None)


NO_STEERING = Steering()
