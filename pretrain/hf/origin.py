"""What an import remembers of its source for a later export.

It lies in the tokenizer's folder, which every run that starts from the import carries along.
"""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from pretrain.errors import UserError

ORIGIN, GENERATION_CONFIG = "origin.json", "generation_config.json"
TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


class Origin(BaseModel):
    format_version: Literal[1, 2] = 2
    hub_name: str | None = None  # never a path
    model_type: str | None = None
    context: int = 0
    dtype: str | None = None
    config: dict[str, Any] = {}  # its config.json but for the architecture; not in version 1

    def save(self, tokenizer: Path) -> None:
        (tokenizer / ORIGIN).write_text(self.model_dump_json(indent=2) + "\n")

    @classmethod
    def load(cls, tokenizer: Path) -> "Origin":
        """Read the origin in a tokenizer's folder. Empty for a model trained from scratch."""
        path = tokenizer / ORIGIN
        try:
            return cls.model_validate_json(path.read_bytes()) if path.exists() else cls()
        except ValidationError:
            raise UserError(f"{path} is damaged or too new; upgrade decay-pretrain") from None
