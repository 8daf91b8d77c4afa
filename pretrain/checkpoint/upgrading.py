"""Read the manifest of an older checkpoint as today's. Its files stay as they are."""

import dataclasses
from typing import Any

from pretrain.config.model_options import ModelOptions
from pretrain.config.run import upgraded_record

from .phases import Phase


def upgraded_manifest(manifest: dict[str, Any], has_own_encoding: bool) -> dict[str, Any]:
    """A copy of the manifest with every field of today's format."""
    manifest = upgraded_model(manifest)
    settings, fingerprints = manifest["settings"], manifest.get("fingerprints")
    if manifest["format_version"] == 1:
        manifest["architecture"] |= _added_in_format_2(manifest, has_own_encoding)
    # A run whose manifest lacks these fields was never steered, so its settings tell them.
    phases = [Phase.first(settings, fingerprints, manifest["origin"])] if fingerprints else []
    warmup = round(settings["train"]["warmup"] * settings["train"]["steps"])
    steps = {"warmup_steps": warmup, "unpenalised_steps": 0}
    return steps | {"phases": phases, "recent_norms": [], "spikes_in_a_row": 0} | manifest


def upgraded_model(stored: dict[str, Any]) -> dict[str, Any]:
    """A copy of a manifest or a plan, with what its `settings` and `architecture` lack."""
    settings = upgraded_record(stored["settings"])
    names = {field.name for field in dataclasses.fields(ModelOptions)}
    options = {name: value for name, value in settings["model"].items() if name in names}
    return stored | {"settings": settings, "architecture": options | stored["architecture"]}


def _added_in_format_2(manifest: dict[str, Any], has_own_encoding: bool) -> dict[str, Any]:
    settings, options = manifest["settings"], manifest["architecture"]["encoding_options"]
    added: dict[str, Any] = {}
    if first := manifest["first_seq_len"]:  # the lengths of any runs between were not stored
        added["trained_length"] = max(first, settings["train"]["seq_len"])
    if has_own_encoding:
        added["builtin_options"] = {"rope": settings["model"]["rope"]}
    elif "gape" in options:
        added["encoding_options"] = options | {"gape": options["gape"] | {"gain": 1.0}}
    return added
