"""Run a transformers model on a short sequence, with one weight matrix in memory at a time."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList

from pretrain.model.weights import is_gate
from pretrain.patching import replaced

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_STREAMED = re.compile(r"\w_(proj|norm)\.")  # parts of attention that a hook of their own loads


class StreamedModel:
    """Runs a model while reading its weights a part at a time.

    `model_class` is a causal language model with Llama's names.
    """

    def __init__(self, model_class: Any, config: Any) -> None:
        self.config = config
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            self._model = model_class(config).eval()

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the tensors that the model's files must hold, by name."""
        shapes = {name: tuple(x.shape) for name, x in self._model.named_parameters()}
        if self.config.tie_word_embeddings:
            shapes.pop(HEAD, None)
        return shapes

    @torch.no_grad()
    def logits(
        self,
        read: Callable[[str], Tensor],
        tokens: Tensor,
        ids: Tensor,
        roundings: Sequence[torch.dtype] = (torch.float32,),
    ) -> Tensor:
        """Compute the logits in float32, as [roundings, tokens, ids].

        Row i has every activation rounded to `roundings[i]`, as a model of that dtype would.
        """

        def rounded(x: Tensor) -> Tensor:
            return torch.stack([row.to(to).float() for row, to in zip(x, roundings, strict=True)])

        x = read(EMBEDDING)[tokens].float().expand(len(roundings), -1, -1)
        with self._streaming(read, rounded) as body:
            hidden = body(inputs_embeds=rounded(x), use_cache=False, return_dict=True)[0]
        return rounded(hidden @ self._head(read, ids).T)

    def generated_logits(
        self, read: Callable[[str], Tensor], tokens: Tensor, ids: Tensor, **options: Any
    ) -> Tensor:
        """[steps, ids] from `generate`, made to choose the last of `tokens` after the others.

        `options` are `generate`'s.
        """
        head, steps, size = self._head(read, ids), [], self.config.vocab_size

        def project(hidden: Tensor) -> Tensor:
            steps.append(hidden[0, -1] @ head.T)
            return hidden.new_zeros(*hidden.shape[:2], size)

        def choose(_: Tensor, scores: Tensor) -> Tensor:
            return torch.full_like(scores, -1e4).index_fill(1, tokens[-1:], 0)

        prompt = tokens[None, :-1]
        with (
            self._streaming(read, lambda x: x) as body,
            replaced(body, "embed_tokens", _Function(lambda x: read(EMBEDDING)[x].float())),
            replaced(self._model, "lm_head", _Function(project)),
            torch.random.fork_rng(devices=[]),
        ):
            self._model.generate(
                prompt, attention_mask=torch.ones_like(prompt),
                logits_processor=LogitsProcessorList([choose]), **options,
            )  # fmt: skip
        return torch.stack(steps)

    def _head(self, read: Callable[[str], Tensor], ids: Tensor) -> Tensor:
        return read(EMBEDDING if self.config.tie_word_embeddings else HEAD)[ids].float()

    @contextmanager
    def _streaming(
        self, read: Callable[[str], Tensor], rounded: Callable[[Tensor], Tensor]
    ) -> Iterator[Any]:
        """Yield the model without its head. Each part loads its weights when it is called."""
        body = self._model.model
        if hasattr(body, "rotary_emb"):  # its frequencies were made on the meta device
            body.rotary_emb = type(body.rotary_emb)(self.config)

        def load(prefix: str, module: nn.Module, *_: Any) -> None:
            names = (name for name, _ in module.named_parameters() if not _STREAMED.match(name))
            own = {name: read(f"{prefix}.{name}").float() for name in names}
            module.load_state_dict(own, strict=False, assign=True)

        def finish(module: nn.Module, _: Any, output: Tensor) -> Tensor:
            module.to("meta")
            return rounded(output)

        with ExitStack() as hooks:
            for name, module in body.named_modules(prefix="model"):
                if name.endswith(".self_attn"):  # its gates and sinks are small, and stay loaded
                    load(name, module)
                elif name.endswith(("_proj", "norm")) and not is_gate(name):
                    hooks.enter_context(module.register_forward_pre_hook(partial(load, name)))
                    hooks.enter_context(module.register_forward_hook(finish))
            for layer in body.layers:
                hooks.enter_context(layer.register_forward_hook(lambda _, __, x: rounded(x)))
            yield body


class _Function(nn.Module):
    """Stands in for an embedding or a head. `generate` takes its device from the first weight."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.weight, self.forward = nn.Parameter(torch.empty(0)), function


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The RMS of the difference over the RMS of `expected`; NaN if either is not finite."""
    size = expected.double().norm().clamp(min=torch.finfo(torch.float32).tiny)
    return ((found - expected).double().norm() / size).nan_to_num(torch.nan, torch.nan).item()


def shape_mismatch(found: dict[str, tuple[int, ...]], expected: dict[str, Any]) -> str | None:
    """Name the first difference between two sets of tensors."""
    for name in expected | found:
        if name not in found:
            return f"{name} is missing"
        if name not in expected:
            return f"{name} has no place in the model"
        if found[name] != expected[name]:
            return f"{name} is {list(found[name])} and should be {list(expected[name])}"
    return None
