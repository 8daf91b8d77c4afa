"""Call `from_pretrained`, and refuse a model that its files do not fill."""

from typing import Any

from accelerate.utils import has_offloaded_params

from pretrain.errors import UserError


def load_whole(model_class: Any, folder: str, name: str, **options: Any) -> Any:
    """Load a model, and refuse it if any weight is missing or misshapen.

    transformers would only warn, and draw the other weights at random. `name` is the user's.
    """
    model, report = model_class.from_pretrained(
        folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
    )
    misshapen = {x if isinstance(x, str) else x[0] for x in report["mismatched_keys"]}
    absent = set(report["missing_keys"])
    for key, x in model.named_parameters():
        if x.is_meta and key not in absent | misshapen:
            owner, _, own_name = key.rpartition(".")
            if not has_offloaded_params(module := model.get_submodule(owner)):
                absent.add(key)
            elif module._hf_hook.weights_map[own_name].shape != x.shape:  # transformers skips these
                misshapen.add(key)
    if not (unfilled := sorted(absent | misshapen)):
        return model
    first, others = unfilled[0], len(unfilled) - 1
    problem = f"{first} has another shape" if first in misshapen else f"{first} is missing"
    problem += f", and {others:,} more are unfilled" if others else ""
    if report["unexpected_keys"]:
        problem += f"; {min(report['unexpected_keys'])} has no place in the model"
    raise UserError(
        f"the weights of {name} do not fit its config.json ({problem}); save the whole model "
        "again with save_pretrained, outside any wrapper such as torch.compile's"
    )
