"""Read the manifest of an older checkpoint as today's. Its files stay as they are."""

from typing import Any

from .phases import Phase


def implied_fields(manifest: dict[str, Any]) -> dict[str, Any]:
    """For a manifest that lacks them: its run was never steered, so its settings tell them."""
    settings, fingerprints = manifest["settings"], manifest.get("fingerprints")
    phases = [Phase.first(settings, fingerprints, manifest["origin"])] if fingerprints else []
    warmup = round(settings["train"]["warmup"] * settings["train"]["steps"])
    steps = {"warmup_steps": warmup, "unpenalised_steps": 0}
    return steps | {"phases": phases, "recent_norms": [], "spikes_in_a_row": 0}


def upgraded_architecture(manifest: dict[str, Any], has_own_encoding: bool) -> dict[str, Any]:
    """Fields that an older version lacks and that are not filled in here take their defaults."""
    architecture, settings = manifest["architecture"], manifest["settings"]
    if manifest["format_version"] > 1:
        return architecture
    added: dict[str, Any] = {}
    if first := manifest["first_seq_len"]:  # the lengths of any runs between were not stored
        added["trained_length"] = max(first, settings["train"]["seq_len"])
    options = architecture["encoding_options"]
    if has_own_encoding:
        added["builtin_options"] = {"rope": settings["model"]["rope"]}
    elif "gape" in options:
        added["encoding_options"] = options | {"gape": options["gape"] | {"gain": 1.0}}
    return architecture | added
