"""Turn the settings into cells of work, each a task at a length with a decoder."""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pretrain.config.evaluation import EvaluationConfig
from pretrain.config.task_names import HARNESS, LOOKUP_TASKS, generates_text, parse_task, task_label
from pretrain.decoding import decoder_named
from pretrain.decoding.batch import left_padded
from pretrain.decoding.decoder import Decoder, Rewriter
from pretrain.decoding.local_pass import LocalPass
from pretrain.decoding.pcd import PAPERS_RATIO, PCD
from pretrain.decoding.prompts import encode
from pretrain.errors import UserError
from pretrain.runs.rows import Row

from .problems import ImpossibleError, PromptBuilder, RecallTask
from .summary import missing_result
from .tasks.by_name import build_task, with_room_to_answer
from .tasks.corpus import Source
from .tasks.harness import Harness
from .tasks.inside import look_inside
from .tasks.lookup import Lookups
from .tasks.perplexity import Passages, run_passages, target_count
from .tasks.recall import describe, run_problems
from .tasks.responses import Responses

_PASSAGES, _LOOKUPS, _INSIDE_PROMPTS = 32, 32, 8  # samples, by default


class Cell(NamedTuple):
    task: str
    length: int
    decoder: str
    samples: int
    batch_size: int
    run: Callable[[Sequence[int]], Iterable[Row]]  # gives a row for each index


class Benchmark(NamedTuple):
    """A cell of lm-eval, which chooses its own samples."""

    task: str
    length: int | None
    decoder: str
    run: Callable[[Responses], Iterable[Row]]


class CellPlanner:
    """Plans the cells, and finds those that cannot be run before any work starts."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: EvaluationConfig,
        files: dict[str, str],
        corpus: Sequence[Source],
        own_tasks: dict[str, RecallTask],
    ) -> None:
        self._model, self._tokenizer, self._settings = model, tokenizer, settings
        self._files, self._corpus, self._own_tasks = files, corpus, own_tasks
        self.targets: list[Any] = []  # which tokens of the corpus perplexity scores
        self.impossible: list[Row] = []

    def plan(self, harness: Harness | None) -> Iterator[Cell | Benchmark]:
        tasks = dict.fromkeys(x for task in self._settings.tasks for x in parse_task(task))
        for name, mode in tasks:
            label = task_label(name, mode)
            lengths: list[Any] = sorted(set(self._settings.lengths))
            if harness and name == HARNESS:
                lengths = harness.lengths(mode, self._settings)
            for length, text in itertools.product(lengths, self._decoders(name, mode)):
                try:
                    decoder = self._checked_decoder(text, name)
                    if length:
                        self._check_room(length)
                    if harness and name == HARNESS:
                        harness.check_room(mode, length, self._tokenizer)
                        whole = functools.partial(
                            self._run_benchmark, harness, mode, length, decoder
                        )
                        yield Benchmark(label, length, text, whole)
                        continue
                    make = self._plan_passages if name == "perplexity" else self._plan_problems
                    make = self._plan_lookups if name in LOOKUP_TASKS else make
                    samples, run = make(name, mode, length, decoder)
                except ImpossibleError as error:
                    self.impossible.append(missing_result(label, length, text, str(error)))
                    continue
                # A batch would share its random numbers, and a sample depends on no other.
                is_sampled = self._settings.temperature and generates_text(name, mode)
                tokens = 0 if is_sampled or mode == "inside" else self._settings.batch_tokens
                yield Cell(label, length, text, samples, max(1, tokens // length), run)

    def _decoders(self, name: str, mode: str) -> list[str]:
        if name == "perplexity" or (mode == "inside" and name != HARNESS):
            return ["greedy"]  # perplexity and `inside` use no decoder
        if self._settings.chat:
            encode(self._tokenizer, "a", chat=True)
        texts = self._settings.decoder_grid() or ["greedy", *["pcd"] * (mode == "salience")]
        return list(dict.fromkeys(map(self._with_ratio, texts)))

    def _with_ratio(self, text: str) -> str:
        """Spell out PCD's default ratio in a decoder's name, unless it is the paper's."""
        decoder = decoder_named(text)
        if not isinstance(decoder, PCD) or decoder.ratio:
            return text
        ratio = decoder.ratio_for(LocalPass(self._model).bases)
        separator = "," if ":" in text else ":"
        return text if ratio == PAPERS_RATIO else f"{text}{separator}ratio={ratio:g}"

    def _checked_decoder(self, text: str, name: str) -> Decoder:
        decoder = decoder_named(text)
        if not isinstance(decoder, Rewriter):
            try:
                with decoder.applied(self._model):
                    pass
            except UserError as error:
                raise ImpossibleError(str(error)) from None
        elif name == HARNESS:
            raise ImpossibleError(f"{text} rewrites prompts, and lm-eval makes its own; drop it")
        elif name in LOOKUP_TASKS:
            raise ImpossibleError(
                f"{text} rewrites a prompt for one question, and {name} asks many; drop it"
            )
        return decoder

    def _run_benchmark(
        self,
        harness: Harness,
        task: str,
        length: int | None,
        decoder: Decoder,
        responses: Responses,
    ) -> Iterator[Row]:
        try:
            yield from harness.run(
                self._model, self._tokenizer, self._settings, task, length, decoder, responses
            )
        except ImpossibleError as error:  # which shows only once the task has been loaded
            yield {"metrics": {}, "missing": str(error)}

    def _check_room(self, length: int) -> None:
        try:
            left_padded(self._model, [[0]], length - 1)
        except UserError as error:
            raise ImpossibleError(f"{str(error).split(';')[0]}; give a shorter length") from None

    def _plan_problems(
        self, name: str, mode: str, length: int, decoder: Decoder
    ) -> tuple[int, Any]:
        builder, model = self._builder(name, length, not mode), self._model
        sampling = self._settings.sampling()

        def run(indexes: Sequence[int]) -> Iterator[Row]:
            batch = [builder.build(index) for index in indexes]
            if mode != "inside":
                seed = random.Random(f"{self._settings.seed}:{name}:{indexes[0]}").getrandbits(62)
                yield from run_problems(model, builder, batch, mode, decoder, seed=seed, **sampling)
                return
            for index, example in zip(indexes, batch, strict=True):
                tokens, needle = builder.forced(example)[0].tokens, example.problem.needle
                found = look_inside(model, self._tokenizer, tokens, needle, pictures=index == 0)
                yield describe(builder, example) | {"output": None} | found

        wanted = self._settings.samples or builder.task.samples
        return (min(wanted, _INSIDE_PROMPTS) if mode == "inside" else wanted), run

    def _plan_lookups(self, name: str, mode: str, length: int, decoder: Decoder) -> tuple[int, Any]:
        settings = self._settings
        lookups = Lookups(name, length, self._tokenizer, settings.chat, settings.seed)
        wanted = settings.samples or _LOOKUPS
        if mode == "inside":
            return min(wanted, _INSIDE_PROMPTS), functools.partial(lookups.inside, self._model)
        return wanted, functools.partial(lookups.run, self._model, decoder)

    def _plan_passages(self, _: str, mode: str, length: int, __: Decoder) -> tuple[int, Any]:
        passages, targets = self._passages, target_count(self._settings.lengths)
        if length > passages.longest:
            raise ImpossibleError(
                f"perplexity needs a document of {length:,} tokens, and the longest has "
                f"{passages.longest:,}; give --corpus long plain texts, or give shorter lengths"
            )

        def run(indexes: Sequence[int]) -> Iterator[Row]:
            rows = [passages.tokens(index, length) for index in indexes]
            if mode == "inside":
                found = list(map(inside, indexes, rows))
            else:
                found = run_passages(self._model, passages, rows, targets)
            for index, row in zip(indexes, found, strict=True):
                yield row | {"document": passages.documents[index]}

        def inside(index: int, row: list[int]) -> Row:
            text: Row = {"prompt": self._tokenizer.decode(row), "answers": [], "output": None}
            found = look_inside(self._model, self._tokenizer, row, "", pictures=index == 0)
            return text | {"prompt_tokens": len(row)} | found

        return (min(len(passages), _INSIDE_PROMPTS) if mode == "inside" else len(passages)), run

    @functools.cache  # noqa: B019  # there is one of these in a process
    def _builder(self, name: str, length: int, generates: bool) -> PromptBuilder:
        settings, task = self._settings, self._own_tasks.get(name) or build_task(name, self._files)
        task = with_room_to_answer(name, task, self._tokenizer) if generates else task
        return PromptBuilder(name, task, length, self._tokenizer, settings.chat, settings.seed)

    @functools.cached_property
    def _passages(self) -> Passages:
        """Passages of the longest length that fits, so that all lengths score the same tokens."""
        if not self._corpus:
            raise UserError("perplexity needs long documents; give --corpus")
        lengths, count = self._settings.lengths, self._settings.samples or _PASSAGES
        length = max(lengths)
        passages = Passages(self._corpus, self._tokenizer, length, count)
        if not len(passages) and min(lengths) <= passages.longest:
            length = max(x for x in lengths if x <= passages.longest)
            passages = Passages(self._corpus, self._tokenizer, length, count)
        first = self._tokenizer.decode(passages.tokens(0, length)) if len(passages) else None
        self.targets = [first, target_count(lengths)]
        return passages
