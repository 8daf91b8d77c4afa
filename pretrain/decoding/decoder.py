"""What a decoder is. Its fields are its options; by itself it decodes as transformers does."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from pretrain.config.section import Section
from pretrain.errors import UserError
from pretrain.patching import cache_in, forward_through, replaced

from .model_parts import unwrapped
from .prefill import in_chunks
from .prompts import Prompt


class Logits(NamedTuple):
    """Logits without a decoder and with it. Each is [..., tokens, vocabulary], in float32."""

    standard: Tensor  # the model's own
    contrasted: Tensor  # what the decoder chooses by; −inf for a token that it rules out


class Decoder(Section):
    takes_chunks: ClassVar[bool] = True  # whether a prompt may come to `patches` in several calls

    def settings(self) -> dict[str, Any]:
        """Defaults for `model.generate`."""
        return {}

    def patches(self, model: Any) -> AbstractContextManager[Any]:
        """Changes to the forward pass. A model that cannot take them is refused."""
        return nullcontext()

    @contextmanager
    def applied(self, model: Any) -> Iterator[None]:
        """In this block `model(...)` and `model.generate` use this decoder, whoever calls them."""
        model = unpatched(model)
        generate = functools.partial(model.generate, **self.settings())

        def call(forward: Callable[..., Any], inputs: dict[str, Any]) -> Any:
            if self.takes_chunks and cache_in(inputs) is not None:
                return in_chunks(model, forward, inputs)
            return forward(**inputs)

        def chunked_generate(*inputs: Any, **settings: Any) -> Any:
            # transformers' own prefill_chunk_size changes the results of dynamic RoPE.
            with forward_through(model, call):
                return generate(*inputs, **settings)

        with (
            replaced(model, "_decoding_with", self),
            replaced(model, "generate", chunked_generate),
            self.patches(model),
        ):
            yield

    def generate(self, model: Any, *inputs: Any, **settings: Any) -> Any:
        """`model.generate(*inputs, **settings)`, with this decoder."""
        with self.applied(model):
            return model.generate(*inputs, **settings)

    def logits(self, model: Any, **inputs: Any) -> Logits:
        """The logits of `model(**inputs)`, without this decoder and with it."""
        inner = unpatched(model)
        standard = in_chunks(inner, inner, inputs).logits.float()
        if type(self).patches is Decoder.patches:
            return Logits(standard, standard)
        with self.applied(model):
            output = in_chunks(inner, model, inputs) if self.takes_chunks else model(**inputs)
        return Logits(standard, output.logits.float())


class Rewriter(Decoder):
    """Changes the prompt, which is then decoded plainly."""

    def rewrite(self, model: Any, tokenizer: Any, prompt: Prompt) -> Prompt:
        raise NotImplementedError

    def patches(self, model: Any) -> AbstractContextManager[Any]:
        raise UserError(f"{type(self).__name__} needs the tokenizer; use `generate_all`")


def unpatched(model: Any) -> Any:
    """The transformers model inside any wrapper. Raises if a decoder is applied to it."""
    model = unwrapped(model)
    if "_decoding_with" in vars(model):
        raise UserError("this model is in a decoder's `applied` block; leave that first")
    return model
