"""The model as transformers runs it: one device, Llama's names, and the trainer's own encodings.

This file is copied into exports, with the files that it imports.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationMixin, PreTrainedModel
from transformers.modeling_layers import GenericForTokenClassification, GradientCheckpointingLayer
from transformers.modeling_outputs import (
    BaseModelOutputWithPast,
    CausalLMOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.utils import can_return_tuple

from decay_attention.arguments import (
    Inputs,
    causal_block,
    checked,
    checked_window,
    scale_of,
    with_clock,
    without_autocast,
)
from decay_attention.block import for_heads, needs_gradient
from decay_attention.decoding import decoding_step
from decay_attention.interface import attention
from decay_attention.reference import reference_weights
from pretrain.config.encoding_parts import BUILTIN_ENCODINGS
from pretrain.config.model_options import USER_KEYS
from pretrain.model.architecture import Architecture, AttentionParts
from pretrain.model.encoding import Encoded
from pretrain.model.length_scale import blank
from pretrain.model.local_mixing import mixed, remembered

from .configuration_decay import DecayConfig
from .gate_cache import check_length, install_gated_layers
from .token_info import TokenInfo, new_entries, seen_keys, steady_mask, token_info, unmixed_before

USER_CLASSES: dict[str, Any] = {}  # an export's last lines fill it in
# transformers 5 renamed `past_key_values` along the way. We take either, and return its own.
_CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


def check_implementation(name: Any) -> None:
    if name not in (None, "sdpa", "eager"):
        raise ValueError(
            f"attn_implementation={name!r} knows nothing of this model's decay, and would give "
            "wrong results; use transformers' own generate, with 'sdpa' or 'eager', which apply it"
        )


def _check_parts(sizes: Architecture, custom: dict[str, Any]) -> None:
    """Refuse a config that names a class, or needs a section of options, which it lacks."""
    for key in sizes.user_classes.keys() - custom.keys():
        raise ValueError(f"{key}={getattr(sizes, key)!r} is neither built in nor this model's own")
    parts = BUILTIN_ENCODINGS.get(sizes.encoding) if not sizes.layer_encodings else None
    if parts and (absent := [x for x in parts.sections if x not in sizes.encoding_options]):
        raise ValueError(
            f"encoding={sizes.encoding!r} needs encoding_options[{absent[0]!r}]; give it the keys "
            f"of model.{absent[0]} in a training config"
        )


def _is_filled(part: nn.Module | Tensor) -> bool:
    """Whether transformers has loaded or initialised a module or a parameter."""
    return getattr(part, "_is_hf_initialized", False)


def _keep_loaded(*parts: nn.Module | None) -> None:
    """End accelerate's offloading of these small parts, and give them their float32 weights.

    It loads a module's weights only while that module is called, and a part may read them anyway.
    """
    for module in (x for part in parts if part is not None for x in part.modules()):
        hook: Any = getattr(module, "_hf_hook", None)
        if getattr(hook, "offload", False):
            stored = hook.weights_map
            for name, absent in list(module.named_parameters(recurse=False)):
                entry = getattr(stored.dataset, "index", {}).get(stored.prefix + name, {})
                if "safetensors_file" in entry:  # transformers 4 gives it the model's dtype
                    entry["dtype"] = "float32"
                value = stored[name].to(hook.execution_device, torch.float32)
                setattr(module, name, nn.Parameter(value, absent.requires_grad))
            hook.offload = False


class DecayAttention(nn.Module):
    def __init__(self, config: DecayConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        width, size = config.hidden_size, config.head_dim
        self.q_proj = nn.Linear(width, config.num_attention_heads * size, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * size, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * size, bias=config.qkv_bias)
        self.o_proj = nn.Linear(config.num_attention_heads * size, width, bias=False)
        norm: Callable[..., nn.Module] = nn.RMSNorm if config.qk_norm else nn.Identity
        self.q_norm, self.k_norm = norm(size, config.rms_norm_eps), norm(size, config.rms_norm_eps)
        self.encoding, self.local_mixing, self.sinks, self.output_gate = self.new_parts()
        sizes = config.as_architecture()
        self.window, self.length_scale = sizes.window(layer), sizes.layer_scale(layer)
        self.cutoff = sizes.layer_cutoff(layer)

    def new_parts(self) -> AttentionParts:
        sizes = self.config.as_architecture()
        # `from_pretrained(encoding=...)` may have replaced a user's class by a built-in one.
        custom = {key: cls for key, cls in USER_CLASSES.items() if key in sizes.user_classes}
        _check_parts(sizes, custom)
        parts = sizes.build_parts(self.layer, custom, self.q_proj.weight.dtype)
        for module in nn.ModuleList(x for x in parts if isinstance(x, nn.Module)).modules():
            for name, value in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, value, persistent=False)  # a constant, never stored
        return parts

    @torch.no_grad()
    def initialize_parts(self, unfilled: set[str]) -> None:
        """Give the parts' buffers, and the parameters named, the values that training starts with.

        transformers leaves both uninitialised if they are not in the weights file.
        """
        parts = self.new_parts()
        for key, part in parts._asdict().items():
            for name, value in part.named_buffers(key) if isinstance(part, nn.Module) else ():
                self.get_buffer(name).copy_(value)
        for full_name, value in parts.named_parameters(self.layer):
            if (name := full_name.partition(".self_attn.")[2]) in unfilled:
                parameter = self.get_parameter(name)
                if name.startswith(USER_KEYS):  # transformers 4 makes it in the model's dtype
                    parameter.data = parameter.data.to(value.dtype)
                parameter.copy_(value)

    def forward(
        self, x: Tensor, info: TokenInfo, cache: Any, with_weights: bool = False, last: int = 0
    ) -> tuple[Tensor, Tensor | None]:
        """Return attention's output and, if asked for, its weights.

        With `last`, the output is of that many tokens at the end. The cache gets them all.
        """
        if hasattr(self, "_hf_hook"):  # under a device map
            _keep_loaded(self.encoding, self.local_mixing)
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        held, unmixed = None if cache is None else cache.layers[self.layer], None
        if (mixing := self.local_mixing) is not None:
            unmixed = torch.cat(remembered(mixing, q, k, v), 1)
            before = unmixed_before(unmixed, mixing.lookback, info, held)
            q, k, v = mixed(mixing, x, (q, k, v), before, info.in_document, info.new_mask)
        q, k, *gates = self.encoding(x, self.q_norm(q), self.k_norm(k), info.positions)
        encoded = Encoded(q.to(v.dtype), k.to(v.dtype), *gates)
        new = new_entries(encoded, v, unmixed, info, held)
        if self.cutoff:
            clock = None if new.clock is None else info.since_document_start(new.clock)
            encoded = encoded._replace(rate=self.cut_rates(encoded.rate, clock, info.positions))
        may_step = not with_weights and not needs_gradient(self.sinks)
        seen, options = seen_keys(encoded, new, info, cache, self.layer, may_step)
        k, v, weights = seen.keys, seen.values, None
        q, positions = encoded.q, info.positions
        if last:
            x, q, positions = x[:, -last:], q[:, :, -last:], positions[:, -last:]
            options["rate"] = None if encoded.rate is None else encoded.rate[..., -last:]
        q = self.scaled_queries(Encoded(q, k, options["rate"], *encoded[3:]), positions, options)
        options = options | {"window": self.window, "sinks": self.sinks}
        if with_weights:
            out, weights = _written_out(q, k, v, **options)
            if seen.columns is not None:  # a column for each token so far, whichever are kept
                columns = seen.columns.clamp(min=0)[:, :, None].expand_as(weights)
                tokens = int(cache.layers[self.layer].get_seq_length())
                weights = weights.new_zeros(*q.shape[:3], tokens).scatter_add(3, columns, weights)
        else:
            attend = _decoded if "bounds" in options else attention
            out = attend(q, k, v, **options, tolerance=self.config.attention_tolerance)
        if self.output_gate is not None:
            out = out * self.output_gate(x, slice(None)).sigmoid().to(out.dtype)[..., None]
        return self.o_proj(out.transpose(1, 2).flatten(2)), weights

    def cut_rates(self, rate: Tensor | None, clock: Tensor | None, positions: Tensor) -> Any:
        if self.cutoff is None or rate is None:
            return rate
        return self.cutoff.rates(self.encoding, rate, clock, positions)

    def scaled_queries(
        self, encoded: Encoded, positions: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """The queries, with the length scale applied past the trained length.

        `encoded` has all keys so far, and `options` are `attention`'s gates and masks.
        """
        scale, keys = self.length_scale, encoded.k.shape[2]
        if scale is None or keys <= scale.trained_length:
            return encoded.q

        def log_keys(window: int | None) -> Tensor:
            q, tolerance = blank(encoded.q), self.config.attention_tolerance
            others: dict[str, Any] = options | {"window": window, "tolerance": tolerance}
            if "bounds" in options:  # any keys serve beside a query of 0, and these need no copy
                k = encoded.k[..., : q.shape[3]]
                return decoding_step(q[..., : k.shape[3]], k, k, **others).lse
            k = blank(encoded.k)
            return attention(q, k, k, **others, return_stats=True)[1].lse

        return scale.queries(encoded, positions, log_keys)


def _decoded(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    return decoding_step(q, k, v, **options).out


def _written_out(
    q: Tensor, k: Tensor, v: Tensor, window: int | None, **gates: Any
) -> tuple[Tensor, Tensor]:
    """Compute attention by way of its full matrix of weights, and return output and weights.

    The output is made from the weights, so that they get gradients, as a stock model's do.
    """
    inputs = with_clock(checked(Inputs(q, k, v, **gates), tolerance=0))
    with without_autocast(q.device):
        block = causal_block(inputs, scale_of(q, None), math.inf, checked_window(window))
        weights = reference_weights(block, inputs.sinks)[0].to(v.dtype)
        return weights @ for_heads(v, q.shape[1]), weights


class SwiGLU(nn.Module):
    def __init__(self, config: DecayConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


class DecayLayer(GradientCheckpointingLayer):
    def __init__(self, config: DecayConfig, layer: int) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = DecayAttention(config, layer)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = SwiGLU(config)

    def forward(
        self, x: Tensor, info: TokenInfo, cache: Any, with_weights: bool = False, last: int = 0
    ) -> Any:
        """Run the layer. It returns one tensor, as hooks expect, unless asked for the weights."""
        out, weights = self.self_attn(self.input_layernorm(x), info, cache, with_weights, last)
        x = x[:, -last:] + out
        x = x + self.mlp(self.post_attention_layernorm(x))
        return (x, weights) if with_weights else x


class DecayPreTrainedModel(PreTrainedModel):
    config_class = DecayConfig
    base_model_prefix = "model"
    _no_split_modules = ("DecayLayer",)
    supports_gradient_checkpointing = True
    _supports_sdpa = _can_compile_fullgraph = True

    def __init__(self, config: DecayConfig) -> None:
        check_implementation(config._attn_implementation)
        super().__init__(config)

    def set_attn_implementation(self, attn_implementation: Any, **_: Any) -> None:
        """Record the implementation, or refuse it. transformers' own method would only warn."""
        if isinstance(attn_implementation, dict):  # by sub-model, and "" is the whole
            attn_implementation = attn_implementation.get("", self.config._attn_implementation)
        check_implementation(attn_implementation)
        self.config._attn_implementation = attn_implementation

    def post_init(self) -> None:
        super().post_init()
        # Set only now, since transformers 4 refuses a name that matches no parameter.
        self._keep_in_fp32_modules_strict = set(USER_KEYS)

    def initialize_weights(self) -> None:
        unfilled = {
            module: {
                name
                for name, parameter in module.named_parameters()
                if not (_is_filled(module) or _is_filled(parameter))
            }
            for module in self.modules()
            if isinstance(module, DecayAttention)
        }
        super().initialize_weights()
        for module, names in unfilled.items():
            module.initialize_parts(names)


class DecayModel(DecayPreTrainedModel):
    def __init__(self, config: DecayConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(DecayLayer(config, i) for i in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.windows = list(map(config.as_architecture().window, range(len(self.layers))))
        self.gradient_checkpointing = False
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        cache: Any = None,
        output_attentions: bool | None = None,
        cache_position: Tensor | None = None,
        last_tokens: int = 0,
        **_: Any,
    ) -> BaseModelOutputWithPast:
        check_implementation(self.config._attn_implementation)  # a server may set it at any time
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give exactly one of input_ids and inputs_embeds")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        cache = past_key_values if cache is None else cache
        if use_cache is None:
            use_cache = self.config.use_cache and not self.training
        recomputes = self.training and self.gradient_checkpointing and torch.is_grad_enabled()
        if cache is None and use_cache and not recomputes:
            cache = DynamicCache(config=self.config)
        if cache is not None:
            install_gated_layers(cache, self.windows)
            if not torch.compiler.is_compiling():
                check_length(cache, cache_position)
            if recomputes:  # the recomputation would add every token a second time
                if not cache.layers[0].is_empty:
                    raise ValueError(
                        "gradient checkpointing cannot go on from a cache, such as prefix "
                        "tuning's; call gradient_checkpointing_disable()"
                    )
                cache = None
        # A device map may put the embedding on another device than the inputs.
        mask, positions = (
            y.to(x.device) if isinstance(y, Tensor) else y for y in (attention_mask, position_ids)
        )
        info = token_info(x, mask, positions, cache)

        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        if output_attentions is None:
            output_attentions = self.config.output_attentions
        states, attentions = [], []
        for layer in self.layers:
            if output_hidden_states:
                states.append(x)
            if output_attentions:
                x, weights = layer(x, info, cache, True)
                attentions.append(weights)
            elif last_tokens and layer is self.layers[-1] and not output_hidden_states:
                x = layer(x, info, cache, False, last_tokens)
            else:
                x = layer(x, info, cache)
        x = self.norm(x)
        return BaseModelOutputWithPast(
            last_hidden_state=x,
            **{_CACHE: cache},
            hidden_states=(*states, x) if states else None,
            attentions=tuple(attentions) if attentions else None,
        )


class DecayForCausalLM(DecayPreTrainedModel, GenerationMixin):
    _tied_weights_keys: ClassVar = {"lm_head.weight": "model.embed_tokens.weight"}
    # Run the last layer only for the tokens of `logits_to_keep`. Hooks would miss the others.
    trims_last_layer = False

    def __init__(self, config: DecayConfig) -> None:
        super().__init__(config)
        self.model = DecayModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Any = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        trims = self.trims_last_layer and isinstance(logits_to_keep, int)
        result = self.model(
            input_ids,
            attention_mask,
            position_ids,
            past_key_values,
            inputs_embeds,
            use_cache,
            cache=cache,
            last_tokens=logits_to_keep if trims else 0,
            return_dict=True,
            **others,
        )
        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits = self.lm_head(result.last_hidden_state[:, kept])
        loss = None
        if labels is not None:
            loss = self.loss_function(logits, labels, self.config.vocab_size, **others)
        return CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            **{_CACHE: result.get(_CACHE)},
            hidden_states=result.hidden_states,
            attentions=result.attentions,
        )

    def create_masks_for_generate(self, attention_mask: Tensor | None, **inputs: Any) -> Any:
        """Give a static cache our layers, and return a padding mask of a steady size.

        `generate` calls this for a static cache. Its own mask would be tokens × tokens.
        """
        cache = inputs["cache"] if "cache" in inputs else inputs["past_key_values"]
        install_gated_layers(cache, self.model.windows)  # before any compiled step
        return None if attention_mask is None else steady_mask(attention_mask, cache)


class DecayForSequenceClassification(DecayPreTrainedModel):
    accepts_loss_kwargs = False  # its loss is a batch's mean, so Trainer must average those

    def __init__(self, config: DecayConfig) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = DecayModel(config)
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **others: Any,
    ) -> SequenceClassifierOutputWithPast:
        """Scores each row's last token that is not padding, by the mask or else by its id."""
        result = self.model(
            input_ids, attention_mask, position_ids, past_key_values, inputs_embeds,
            return_dict=True, **others,
        )  # fmt: skip
        logits = self.score(result.last_hidden_state)
        batch, tokens = logits.shape[:2]
        real = torch.arange(tokens, device=logits.device).expand(batch, -1)
        padding = self.config.pad_token_id
        if batch > 1 and attention_mask is None and padding is None:
            raise ValueError("give a batch its attention_mask, or set config.pad_token_id")
        if attention_mask is not None:
            real = real * attention_mask[:, -tokens:].to(real.device, torch.bool)
        elif input_ids is not None and padding is not None:
            real = real * (input_ids != padding).to(real.device)
        pooled = logits[torch.arange(batch, device=real.device), real.argmax(-1)]
        loss = None
        if labels is not None:
            loss = self.loss_function(labels=labels, pooled_logits=pooled, config=self.config)
        return SequenceClassifierOutputWithPast(
            loss=loss,
            logits=pooled,
            **{_CACHE: result.get(_CACHE)},
            hidden_states=result.hidden_states,
            attentions=result.attentions,
        )


class DecayForTokenClassification(GenericForTokenClassification, DecayPreTrainedModel):
    accepts_loss_kwargs = False

    def __init__(self, config: DecayConfig) -> None:
        # The generic one would call AutoModel, which asks again whether to trust this file.
        DecayPreTrainedModel.__init__(self, config)
        self.num_labels = config.num_labels
        self.model = DecayModel(config)
        dropout = getattr(config, "classifier_dropout", None)
        self.dropout = nn.Dropout(0.1 if dropout is None else dropout)  # as Llama's
        self.score = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()
