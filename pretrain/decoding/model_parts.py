"""Where a Hugging Face model keeps its layers and its position encoding.

Parts are found by name and shape, never with `isinstance`: an export that runs its own code has
copies of our classes, from the release that wrote it.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pretrain.errors import UserError


def unwrapped(model: Any) -> Any:
    """The model that generates, inside any wrapper such as PEFT's."""
    return next((x for x in model.modules() if hasattr(type(x), "can_generate")), model)


def input_device(model: Any) -> torch.device:
    """`model.device`, or the CPU if the first weights are offloaded: accelerate moves inputs on."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def decoder_layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise UserError(f"cannot find the {count} layers of {describe(model)}; use --decoder greedy")


def encodings(model: nn.Module) -> list[Any]:
    """List each layer's encoding. The list is empty unless the model is one of ours."""
    return [x for name, x in model.named_modules() if name.endswith(".self_attn.encoding")]


@contextmanager
def watching_attention(model: nn.Module, see: Callable[..., None]) -> Iterator[None]:
    """Within the block, watch a model of ours attend over one unpadded sequence with no cache.

    Calls `see(encoding, q, k, options)` for each layer, with what that passes to `attention`.
    """

    def hook(layer: Any, encoding: Any, args: Any, encoded: Any) -> None:
        q, k, rate, exposure, tick = encoded
        clock = None if tick is None else tick.double().cumsum(-1)
        if hasattr(layer, "cut_rates"):  # the code in an export before format 3 lacks it
            rate = layer.cut_rates(rate, clock, args[-1])
            encoded = encoded._replace(rate=rate)
        options = {"rate": rate, "exposure": exposure, "clock": clock}
        if hasattr(layer, "scaled_queries"):  # the code in an export of format 1 lacks it
            q = layer.scaled_queries(encoded, args[-1], options)
        options |= {name: getattr(layer, name, None) for name in ("window", "sinks")}
        see(encoding, q, k, options)

    layers: list[Any] = [x for name, x in model.named_modules() if name.endswith(".self_attn")]
    with ExitStack() as stack:
        for layer in (x for x in layers if hasattr(x, "encoding")):
            stack.enter_context(layer.encoding.register_forward_hook(partial(hook, layer)))
        yield


def parts_named(kind: str, encoding: nn.Module) -> list[Any]:
    """The built-in encodings of one kind, such as `Rope`, that an encoding is made of."""
    return [x for x in encoding.modules() if any(c.__name__ == kind for c in type(x).__mro__)]


def frequency_buffers(model: nn.Module) -> dict[Any, list[str]]:
    """transformers' rotary modules, with the names of their frequencies: one a type of layer."""
    found = {
        module: [
            name
            for name, _ in module.named_buffers(recurse=False, remove_duplicate=False)
            if name.endswith("inv_freq") and not name.endswith("original_inv_freq")
        ]
        for module in model.modules()
    }
    return {module: names for module, names in found.items() if names}


def rotary_tables(model: nn.Module) -> list[Any]:
    """The modules in which GPT-J and its kin look their sines and cosines up."""
    return [
        x
        for x in model.modules()
        if isinstance(getattr(x, "embed_positions", None), Tensor)
        and hasattr(x, "pos_embd_dim" if "Rotary" in type(x).__name__ else "rotary_dim")
    ]


def has_position_table(model: Any) -> bool:
    """Whether the model looks its positions up in a table, and so cannot run past the last."""
    words = model.get_input_embeddings()
    learned = any(isinstance(x, nn.Embedding) and x is not words for x in model.modules())
    computed = frequency_buffers(model) or encodings(model)
    return bool(rotary_tables(model)) or (learned and not computed)


def rotary_base(module: Any, buffer: str) -> float | None:
    config = getattr(module, "config", None)
    section = getattr(config, "rope_parameters", None) or {}
    section = section.get(buffer.removesuffix("_inv_freq"), section)
    return section.get("rope_theta") or getattr(config, "rope_theta", None)


def describe(model: Any) -> str:
    pattern = ",".join(getattr(model.config, "layer_encodings", ()))
    encoding = pattern or getattr(model.config, "encoding", None)
    return f"a model with the encoding {encoding}" if encoding else type(model).__name__
