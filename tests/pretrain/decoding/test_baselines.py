import math

import pytest
import torch

from pretrain.decoding import continuation_logits, decoder_named, generate_all
from pretrain.decoding.decoder import Decoder
from pretrain.decoding.dola import DoLaHigh, DoLaLow
from pretrain.decoding.ms_poe import MsPoE
from pretrain.decoding.prompts import encode
from pretrain.decoding.rephrase import REQUEST, Rephrase
from pretrain.decoding.rerank import Rerank, last_attention
from pretrain.errors import UserError
from tests.pretrain.decoding import formulas
from tests.pretrain.decoding.tiny import PROMPTS, assert_close, build, byte_tokenizer, steps

pytestmark = pytest.mark.quick

SENTENCES = ["Ann has a key.", " Bob has a ring.", " Cy has a clock.", " Di has a gate."]
QUESTION = " Who has the key? It is"


def new_tokens(model, prompts, decoder, count=4):
    results = generate_all(model, byte_tokenizer(), prompts, decoder=decoder, max_new_tokens=count)
    return [result.token_ids for result in results]


@pytest.mark.parametrize("kind", ["llama", "fox"])
def test_beam_search_keeps_the_likeliest_sequences(kind):
    model, expected, prompts = build(kind), [], [*PROMPTS, *([x] for x in b"abcde")]
    for prompt in prompts:
        beams = [(0.0, [])]
        for _ in range(4):
            grown = [
                (score + value, [*new, token])
                for score, new in beams
                for last in [formulas.forward(model, prompt + new).logits[-1]]
                for token, value in enumerate(last.log_softmax(-1).tolist())
            ]
            beams = sorted(grown, reverse=True)[:3]
        expected.append(beams[0][1])
    assert new_tokens(model, prompts, decoder_named("beam:beams=3")) == expected
    assert new_tokens(model, prompts, Decoder()) != expected


@pytest.mark.parametrize("kind", ["llama", "alibi+qdecay"])
@pytest.mark.parametrize(("name", "candidates"), [("dola-low", [0, 2]), ("dola-high", [4, 6])])
def test_dola(kind, name, candidates):
    model = build(kind, num_hidden_layers=8)
    tokens, logits = steps(decoder_named(name), model, PROMPTS)
    for prompt, new, found in zip(PROMPTS, tokens, logits, strict=True):
        result = formulas.forward(model, prompt + new[:-1])
        for step, place in enumerate(range(len(prompt) - 1, len(result.logits))):
            p, head = result.logits[place].softmax(-1), model.lm_head.weight.double()
            early = [(head @ result.states[n][place]).softmax(-1) for n in candidates]
            q = max(
                early, key=lambda q, p=p: sum((x * (2 * x / (p + q)).log()).sum() for x in (p, q))
            )
            expected = torch.where(p >= 0.1 * p.max(), (p / q).log(), -math.inf)
            torch.testing.assert_close(found[step].double(), expected, atol=5e-4, rtol=1e-4)
            seen = prompt + new[:step]
            expected[seen] = torch.where(expected > 0, expected / 1.2, expected * 1.2)[seen]
            assert new_tokens(model, [seen], decoder_named(name), 1) == [[expected.argmax()]]


def test_dola_has_the_buckets_of_its_paper():
    for layers, low, high in [(32, 16, 16), (40, 20, 20), (60, 20, 40), (80, 20, 60)]:
        assert DoLaLow().candidates(layers, tied=False) == range(0, low, 2)
        assert DoLaHigh().candidates(layers, tied=False) == range(high, layers, 2)
    assert DoLaLow().candidates(30, tied=True) == range(2, 15, 2)
    for layers in range(1, 6):
        for decoder in (DoLaLow(), DoLaHigh()):
            assert max(decoder.candidates(layers, tied=True)) < layers


def ms_poe(model, prompt, new):
    n, kv_heads = len(prompt), model.config.num_key_value_heads

    def divisors(layer, q, k):
        weights = (q[:, n - 1, None] @ k[:, :n].mT / math.sqrt(q.shape[-1])).softmax(-1)
        awareness = (weights > 3 * weights.mean(-1, keepdim=True)).view(kv_heads, -1).sum(1)
        ratios = torch.ones(kv_heads, dtype=float)
        for i, head in enumerate(sorted(range(kv_heads), key=lambda head: -awareness[head])):
            ratios[head] = 1.2 + i * (1.8 - 1.2) / (kv_heads - 1) if layer >= 2 else 1
        return ratios.repeat_interleave(len(q) // kv_heads)[:, None, None]

    return formulas.forward(model, prompt + new[:-1], divisors=divisors).logits[n - 1 :]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"num_key_value_heads": 4}),
        ("llama", {"attn_implementation": "eager"}),
        ("p-rope+gape", {"num_key_value_heads": 4}),
        ("rope", {}),
    ],
)
def test_ms_poe(kind, changes):
    model = build(kind, num_hidden_layers=4, **changes)
    tokens, logits = steps(MsPoE(), model, PROMPTS)
    scored = continuation_logits(model, byte_tokenizer(), PROMPTS, tokens, decoder=MsPoE())
    for prompt, new, found, forced in zip(PROMPTS, tokens, logits, scored, strict=True):
        expected = ms_poe(model, prompt, new)
        assert_close(found, expected)
        assert_close(forced.contrasted, expected)
        assert (forced.standard - expected).abs().max() > 0.05


@pytest.mark.parametrize("kind", ["alibi", "gpt2", "cohere"])
def test_ms_poe_refuses_what_it_cannot_rescale(kind):
    with pytest.raises(UserError, match="rotates as Llama does"):
        steps(MsPoE(first_layer=0), build(kind, head_dim=8), PROMPTS)


@pytest.mark.parametrize("kind", ["llama", "rope+gape", "fox+qdecay", "alibi", "nope"])
def test_reranking_sorts_by_attention(kind):
    model, tokenizer, order = build(kind), byte_tokenizer(), SENTENCES
    for _ in range(2):
        tokens = list(("".join(order) + QUESTION).encode())
        weights = torch.stack(formulas.forward(model, tokens).attention)[:, :, -1].mean((0, 1))
        assert_close(last_attention(model, tokens), weights)
        starts = {x: "".join(order).index(x) for x in order}
        score = {x: weights[max(1, start) : start + len(x)].mean() for x, start in starts.items()}
        order = sorted(order, key=score.get)
    text, expected = "".join(SENTENCES) + QUESTION, "".join(order) + QUESTION
    decoder = Rerank(segment=10)
    assert (
        bytes(decoder.rewrite(model, tokenizer, encode(tokenizer, text)).tokens)
        == expected.encode()
    )
    assert new_tokens(model, [text], decoder) == new_tokens(model, [expected], Decoder())


@pytest.mark.parametrize(
    ("kind", "attention"), [("mistral", "eager"), ("mistral", "sdpa"), ("gemma2", "eager")]
)
def test_reranking_sees_windows_and_caps(kind, attention):
    changes = {"sliding_window": 8, "attn_logit_softcapping": 2.0 if attention == "eager" else None}
    model, eager = (build(kind, attn_implementation=x, **changes) for x in (attention, "eager"))
    weights = eager(torch.tensor(PROMPTS[:1]), output_attentions=True).attentions
    assert_close(last_attention(model, PROMPTS[0]), torch.cat(weights)[:, :, -1].mean((0, 1)))


def test_reranking_says_when_there_is_nothing_to_sort():
    with pytest.warns(UserWarning, match="keeps its order"):
        new_tokens(build("llama"), ["Why?"], Rerank())


def test_rephrasing_puts_the_restatement_before_the_question():
    model, tokenizer, context = build("llama"), byte_tokenizer(), "".join(SENTENCES)
    (reply,) = generate_all(model, tokenizer, [context + QUESTION + REQUEST], max_new_tokens=5)
    expected = f"{context}\nRelevant passage: {reply.text.strip()}\n{QUESTION}"
    decoder, text = Rephrase(tokens=5), context + QUESTION
    assert new_tokens(model, [text], decoder) == new_tokens(model, [expected], Decoder())
    (found,) = continuation_logits(model, tokenizer, [text], [[1]], decoder=decoder)
    for logits, prompt in zip(found, (text, expected), strict=True):
        assert_close(logits, formulas.forward(model, list(prompt.encode())).logits[-1:])
