"""The files of a model to import, in a folder or on the Hub."""

import os
from pathlib import Path
from typing import Any

from data_prep.tokenization.model_files import INDEX, SINGLE_FILE, HubFiles, ModelFiles
from pretrain.errors import UserError
from pretrain.hf.weight_files import WeightFiles, shard_names

_ADVICE = "give a model's folder, or its Hugging Face name"


class SourceModel:
    """The Hugging Face model to import, from a folder or the Hub.

    Files are fetched as they are asked for, so a refusal comes before the weights do.
    """

    def __init__(self, name: str) -> None:
        path = Path(os.path.expanduser(name))
        self.hub_name = None if os.path.isdir(path) else name  # noqa: PTH112  # never raises
        self.name = self.hub_name or str(path)
        if self.hub_name and (name.startswith((".", "/", "~")) or os.path.lexists(path)):
            raise UserError(f"{name} is not a folder; {_ADVICE}")
        self.files = (HubFiles if self.hub_name else ModelFiles)(self.name)

    def config(self) -> dict[str, Any]:
        config = self.files.settings("config.json")
        if config is None:
            raise UserError(f"{self.name} has no config.json; {_ADVICE}")
        return config

    def weights(self) -> WeightFiles:
        if single := self.files.file(SINGLE_FILE):
            return WeightFiles([single])
        index = self.files.file(INDEX)
        if index is None:
            raise UserError(
                f"{self.name} has no {SINGLE_FILE}, and pickled weights such as pytorch_model.bin "
                "are never opened; fetch the safetensors, or write them with save_pretrained"
            )
        return WeightFiles(self.files.file(x) or index.with_name(x) for x in shard_names(index))
