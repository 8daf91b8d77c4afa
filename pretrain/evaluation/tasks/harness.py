"""Standard benchmarks and LongBench, through lm-eval."""

import contextlib
import logging
import math
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from data_prep.errors import NO_ROOM, failed_write
from pretrain.config.evaluation import LONGEST, EvaluationConfig
from pretrain.decoding.batch import left_padded
from pretrain.decoding.decoder import Decoder
from pretrain.decoding.model_parts import input_device
from pretrain.decoding.plain import special_tokens_only, with_sampling
from pretrain.errors import UserError
from pretrain.evaluation.intervals import Estimate, mean, metric_bounds
from pretrain.evaluation.problems import ImpossibleError, plain_tokens
from pretrain.runs.rows import Row

from .likelihoods import is_one_chunk, score_continuations
from .responses import Responses
from .ruler_needles import NOISE

_ROLLING_WINDOW, _RULER_LENGTH = 2048, 4096  # without --lengths
_GENERATE = "generate_until"
# These try without end if their prompt does not fit, and ignore signals meanwhile.
_NEED_ROOM = ("ruler", "longcxt", "ruler_vt", "ruler_cwe", "ruler_fwe")
_LEAST_LENGTH, _LEAST_BYTES_PER_TOKEN = 1024, 3
_INLINE = {"group", "include", "class", "dataset_path", "custom_dataset"}  # keys that define a task
_DEFAULT_SEED = 1234  # the harness's, for few-shot examples and NumPy. For `random` it has 0.


class Harness:
    def __init__(self, names: list[str], include: str | None) -> None:
        """Find the tasks. `include` is a folder of task files, which may run code."""
        try:
            from lm_eval.tasks import TaskManager
        except ImportError:
            advice = "pip install 'decay-pretrain[lm-eval]'"
            raise UserError(f"lm-eval is not installed; {advice}") from None
        # The manager gives this to each task that it loads, as it then is. It drops an empty one.
        self._metadata: dict[str, Any] = {"tokenizer": None}
        options = {"include_path": include, "metadata": self._metadata}
        self._manager = TaskManager(**options, include_defaults=include is None)
        # Indexing the built-in tasks is slow, so it is done only if one may be meant.
        if include and any(x not in self._manager.task_index for x, _ in self._members(names)):
            self._manager = TaskManager(**options)
        for name, config in self._members(names):
            if name not in self._manager.task_index and not config.keys() & _INLINE:
                raise UserError(f"lm-eval has no task {name}; check it, or add --include-path")

    def _members(
        self, items: list[Any], given: Row | None = None, within: tuple[str, ...] = ()
    ) -> Iterator[tuple[str, Row]]:
        """Walk these tasks, groups and tags, and yield each member with its final settings."""
        for item in items:
            own = item if isinstance(item, dict) else {}
            name = str(own.get("group", own.get("task", item)))
            entry = self._manager.task_index.get(name)
            config = ((entry and entry.cfg) or {}) | (given or {}) | own
            yield name, config
            inside = sorted(entry.tags) if entry and not entry.cfg else config.get("task")
            if isinstance(inside, list):
                if name in within:
                    raise UserError(f"lm-eval's group {name} contains itself; check its file")
                passed = {k: v for k, v in config.items() if k not in ("group", "task")}
                yield from self._members(inside, passed, (*within, name))

    def is_made_to_length(self, name: str) -> bool:
        """Whether the task's prompts are built to a length, as only lm-eval's RULER's are."""
        index = self._manager.task_index
        entries = [index.get(x) for x, config in self._members([name]) if "group" not in config]
        return bool(entries) and all(
            x and x.yaml_path and x.yaml_path.parent.match("lm_eval/tasks/ruler") for x in entries
        )

    def draws_examples(self, name: str) -> bool:
        """Whether its prompts depend on the few-shot seed, or on NumPy's, which is the same."""
        for member, config in self._members([name]):
            sampler = (config.get("fewshot_config") or {}).get("sampler")
            is_drawn = config.get("num_fewshot") and sampler != "first_n"
            if member == "ruler_vt" or (is_drawn and "group" not in config):
                return True
        return False

    def lengths(self, name: str, settings: EvaluationConfig) -> list[int | None]:
        if self.is_made_to_length(name):
            return [*sorted(set(settings.lengths or [_RULER_LENGTH]))]
        return [None]

    def check_room(self, name: str, length: int | None, tokenizer: Any) -> None:
        tokens = len(plain_tokens(tokenizer, NOISE))
        is_short = (length or _RULER_LENGTH) < _LEAST_LENGTH
        needs_room = any(x in _NEED_ROOM for x, _ in self._members([name]))
        if needs_room and (is_short or len(NOISE) < _LEAST_BYTES_PER_TOKEN * tokens):
            raise ImpossibleError(
                f"lm-eval's {name} needs {_LEAST_LENGTH:,} tokens or more, of at least "
                f"{_LEAST_BYTES_PER_TOKEN} bytes each on average; use our own, as in --task ruler"
            )

    def tasks(self, name: str) -> dict[str, Any]:
        """Load a task, or a group's tasks. Only `run` can load one that needs a tokenizer."""
        return self._manager.load([name])["tasks"]

    def run(
        self,
        model: Any,
        tokenizer: Any,
        settings: EvaluationConfig,
        name: str,
        length: int | None,
        decoder: Decoder,
        responses: Responses,
    ) -> Iterator[Row]:
        """Yield a row for each sample, and last a row with the `metrics`. A part yields none."""
        from lm_eval import evaluate

        seed = settings.seed % 2**32
        loaded = self._load(name, length, tokenizer, seed)
        wrapped = _wrap(model, tokenizer, settings, decoder, loaded["tasks"], responses)
        try:
            with explaining(name, OSError, ImportError):  # some metrics are downloaded only now
                found = evaluate(
                    lm=wrapped, task_dict=loaded, limit=settings.samples, bootstrap_iters=1000,
                    apply_chat_template=settings.chat, fewshot_as_multiturn=True,
                )  # fmt: skip
        except _ShareDoneError:
            return
        except ImpossibleError as error:
            raise ImpossibleError(f"{name}: {error}") from None
        for subtask, samples in found["samples"].items():
            for sample in samples:
                prompt = str(sample["arguments"][0][0])
                yield {
                    "subtask": subtask,
                    "prompt": prompt,
                    "prompt_tokens": len(wrapped.tok_encode(prompt)),
                    "answers": [str(sample["target"])],
                    "output": "\n".join(map(str, sample["filtered_resps"])),
                }
        generation = {
            subtask: _generation(task.instances[0].args[1], settings)
            for subtask, task in loaded["tasks"].items()
            if task.instances[0].request_type == _GENERATE
        }
        drawn = {"fewshot_seed": seed or _DEFAULT_SEED} if self.draws_examples(name) else {}
        metrics = dict(_metrics(found, length))
        yield {"metrics": metrics, "generation": generation} | drawn | responses.cost

    def _load(self, name: str, length: int | None, tokenizer: Any, seed: int) -> dict[str, Any]:
        """Load a task, seeded as by `simple_evaluate`, which would hide the loaded tasks."""
        random.seed(seed)
        np.random.seed(seed or _DEFAULT_SEED)
        # This module shuffles with a generator of its own, which starts again on import.
        sys.modules.pop("lm_eval.tasks.ruler.cwe_utils", None)
        with tempfile.TemporaryDirectory() as folder:
            # RULER's tasks load the tokenizer again, and would run any code that it names.
            tokenizer.init_kwargs.pop("auto_map", None)
            try:
                tokenizer.save_pretrained(folder)
            except Exception as error:  # which is all that tokenizers raises for a full disk
                raise UserError(
                    f"cannot write {folder}: {error}. Make room there, or set TMPDIR."
                ) from None
            self._metadata.clear()
            self._metadata |= {"tokenizer": folder}
            self._metadata |= {"max_seq_lengths": [length]} if length else {}
            try:
                with explaining(name, OSError, ImportError, LookupError):
                    loaded = self._manager.load([name])
            except ValueError as error:
                if length:  # RULER's way to say that no prompt fits
                    raise ImpossibleError(f"{name}: {_cause(error)}") from None
                raise UserError(f"lm-eval cannot load {name} ({_cause(error)})") from None
        for subtask, task in loaded["tasks"].items():
            if task.config.unsafe_code:
                raise UserError(f"{subtask} runs code that the model writes; use lm-eval itself")
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(seed or _DEFAULT_SEED)
        return loaded


@contextlib.contextmanager
def explaining(name: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn these errors of lm-eval into a `UserError`, and send what tasks print to stderr."""
    from datasets import config, exceptions

    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except (*kinds, exceptions.DatasetGenerationError) as outer:
        is_wrapped = isinstance(outer, exceptions.DatasetGenerationError)
        error = (outer.__cause__ or outer) if is_wrapped else outer
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            action = f"write {error.filename or config.HF_DATASETS_CACHE}"
            raise UserError(failed_write(error, action, "set HF_HOME")) from None
        advice = "it may need the internet"  # for a data set, or for NLTK's sentence splitter
        if isinstance(error, ImportError):
            advice = "install what it names"
        elif is_wrapped or isinstance(error, KeyError | IndexError):
            advice = "check the task's files"
        raise UserError(f"lm-eval cannot load {name} ({_cause(error)}); {advice}") from None


def _cause(error: BaseException) -> str:
    return next((x.strip() for x in str(error).splitlines() if x.strip("* ")), "")


class _ShareDoneError(Exception):
    """Leaves the harness before it scores, since a part has only some of the responses."""


def _wrap(
    model: Any,
    tokenizer: Any,
    settings: EvaluationConfig,
    decoder: Decoder,
    tasks: dict[str, Any],
    responses: Responses,
) -> Any:
    from lm_eval.models.huggingface import HFLM

    replies: dict[int, Iterator[Any]] = {}  # by the id of a request, which may be repeated

    class Whole(HFLM):
        """lm-eval's model with no length limit, so no prompt is cut, and with our decoder."""

        device = input_device(model)

        def _replay(self, requests: list[Any], **_: Any) -> list[Any]:
            if not replies:  # by the first call, the harness has made every task's requests
                self._respond_to_all()
            return [next(replies[id(request)]) for request in requests]

        generate_until = loglikelihood = loglikelihood_rolling = _replay

        def _respond_to_all(self) -> None:
            documents: dict[tuple[str, int, str], list[Any]] = defaultdict(list)
            for name, task in tasks.items():
                for x in task.instances:
                    documents[name, x.doc_id, x.request_type] += [x] * x.repeats
            if type(decoder) is not Decoder and any(key[2] != _GENERATE for key in documents):
                raise ImpossibleError("it scores by likelihood, which takes no decoder")
            work = [((*key, [x.args for x in each]), each) for key, each in documents.items()]
            if (found := responses.complete(work, self._respond)) is None:
                raise _ShareDoneError
            for requests, answers in zip(documents.values(), found, strict=True):
                replies.update(dict.fromkeys(map(id, requests), iter(answers)))

        def _respond(self, requests: list[Any], seed: int) -> list[Any]:
            kind, window = requests[0].request_type, max(settings.lengths, default=_ROLLING_WINDOW)
            self._max_length = window if kind == "loglikelihood_rolling" else LONGEST
            torch.manual_seed(settings.seed ^ seed)
            return getattr(HFLM, kind)(self, requests, disable_tqdm=True)

        def _loglikelihood_tokens(self, requests: Any, **options: Any) -> Any:
            texts = [((x + y)[-self.max_length - 1 :], len(y)) for _, x, y in requests]
            # The harness's own way holds every token's logits, but gives its scores to the bit.
            if all(is_one_chunk(model, len(tokens)) for tokens, _ in texts):
                return super()._loglikelihood_tokens(requests, **options | {"disable_tqdm": True})
            return score_continuations(model, texts)

        def _model_call(self, inputs: Any, *others: Any, **options: Any) -> Any:
            left_padded(model, inputs.tolist())  # refuses what a table of positions cannot hold
            return super()._model_call(inputs, *others, **options)

        def _model_generate(self, context: Any, max_length: int, stop: Any, **options: Any) -> Any:
            left_padded(model, context.tolist(), max_length - context.shape[1] - 1)
            with special_tokens_only(model), decoder.applied(model):
                options = _generation(options, settings)
                return super()._model_generate(context, max_length, stop, **options)

    logging.getLogger("lm_eval.models.huggingface").setLevel(logging.ERROR)
    return Whole(model, tokenizer=tokenizer, max_length=LONGEST)


def _generation(own: dict[str, Any], settings: EvaluationConfig) -> dict[str, Any]:
    """A task's own settings, except where the user has given one."""
    plain = {"temperature": _temperature(own), "do_sample": False}
    return with_sampling(own | plain | settings.sampling())


def _temperature(own: dict[str, Any]) -> float:
    if own.get("do_sample") is False:
        return 0
    return float(own.get("temperature", 1 if own.get("do_sample") else 0) or 0)


def _metrics(found: dict[str, Any], length: int | None) -> Iterator[tuple[str, Estimate]]:
    for task, values in found["results"].items():
        for key, value in values.items():
            metric, comma, kept = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, int | float):
                continue
            if metric.isdigit() and value == -1:  # RULER's mark for a length that it did not run
                continue
            each = [x.get(metric) for x in found["samples"].get(task, ()) if x["filter"] == kept]
            # RULER names its metric after the length. One name makes the lengths one curve.
            shown = "score" if metric == str(length) else metric
            name = f"{task}/{shown}{'' if kept == 'none' else f'/{kept}'}"
            yield name, _estimate(metric, value, values.get(f"{metric}_stderr,{kept}"), each)


def _estimate(metric: str, value: float, error: Any, each: list[Any]) -> Estimate:
    """Give a metric our interval if it is a mean of samples, or else lm-eval's standard error."""
    if each and all(isinstance(x, int | float | np.number | np.bool_) for x in each):
        scores = list(map(float, each))
        if math.isclose(statistics.fmean(scores), value, rel_tol=1e-6):
            least, most = metric_bounds(metric, max(scores))
            if most == math.inf and set(scores) <= {0, 1}:  # right or wrong, under any name
                least, most = 0, 1
            return mean(scores, least, most)._replace(score=value)
    if not isinstance(error, int | float):
        return Estimate(value, None, None)
    return Estimate(value, value - 1.96 * error, value + 1.96 * error)
