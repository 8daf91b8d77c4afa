import json

import pytest
import torch

from pretrain.cli.main import main
from pretrain.decoding import PCD
from pretrain.decoding.by_name import DECODERS
from pretrain.decoding.decoder import Decoder
from pretrain.hf.loading import load_model
from tests.data_prep.corpora import digit_triples, save_tokenizer
from tests.pretrain.decoding.tiny import build, byte_tokenizer, steps

pytestmark = pytest.mark.quick

TEMPLATE = "{% for x in messages %}<{{ x.role }}>{{ x.content }}{% endfor %}<reply>"
UNWANTED = {"do_sample": True, "top_k": 2, "top_p": 0.1, "repetition_penalty": 9.0, "num_beams": 3}
UNWANTED |= {"suppress_tokens": list(range(128)), "stop_strings": ["a"], "max_new_tokens": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("model"), build("llama", num_hidden_layers=4)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(UNWANTED))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return model, ["generate", str(folder), "--max-new-tokens", "4"]


def test_prompts_from_the_line_and_from_files_in_one_batch_with_a_template(model, tmp_path, capsys):
    (tmp_path / "prompt.txt").write_bytes("a key\r\né\r\n".encode("utf-16"))
    options = ["--prompt", "ring", "--prompt-file", f"{tmp_path}/prompt.txt", "--chat", "--json"]
    assert main([*model[1], *options, "--decoder", "pcd:beta=1"]) == 0
    found = [json.loads(line)["token_ids"] for line in capsys.readouterr().out.splitlines()]
    rows = [list(f"<user>{text}<reply>".encode()) for text in ("ring", "a key\né")]
    assert found == [steps(PCD(beta=1), model[0], [row])[0][0] for row in rows]


@pytest.mark.parametrize("decoder", DECODERS)
def test_every_decoder_streams_what_it_returns(model, capsys, decoder):
    line = [*model[1], "--decoder", decoder, "--prompt", "The rate is 7. " * 20 + "What is it?"]
    line += ["--temperature", "0.7", "--seed", "3"]
    assert main([*line, "--json"]) == 0
    text = json.loads(capsys.readouterr().out)["text"]
    assert main(line) == 0
    assert capsys.readouterr().out == text + "\n"


def test_weights_may_stay_on_the_disk(model, capsys):
    assert main([*model[1], "--prompt=ring", "--json", "--device-map", "cpu=140kB"]) == 0
    found = json.loads(capsys.readouterr().out)["token_ids"]
    assert [found] == steps(Decoder(), model[0], [list(b"ring")])[0]


def test_running_out_of_memory_is_one_message(model, capsys, monkeypatch):
    monkeypatch.setattr(type(model[0].model), "forward", lambda *_, **__: torch.empty(2**58))
    assert main([*model[1], "--prompt=ring"]) == 2
    error = capsys.readouterr().err
    assert "ran out of memory while generating" in error and "Traceback" not in error


def first_tokens(model, capsys, line):
    """Of 600 samples of one prompt."""
    words = [*["--prompt=ring"] * 600, "--batch-size=600", "--max-new-tokens=1", "--json"]
    assert main([*model[1], *words, *line.split()]) == 0
    rows = list(map(json.loads, capsys.readouterr().out.splitlines()))
    return {row["token_ids"][0] for row in rows}, rows[0]["settings"]


def test_sampling_is_among_all_tokens_unless_a_flag_says_otherwise(model, capsys):
    chances, best = model[0](torch.tensor([list(b"ring")])).logits[0, -1].softmax(-1).sort(0, True)
    found, settings = first_tokens(model, capsys, "--temperature=1 --top-k=3")
    assert (found, settings["top_k"]) == (set(best[:3].tolist()), 3)
    nucleus = best[chances.cumsum(0) - chances < 0.5]
    assert first_tokens(model, capsys, "--temperature=1 --top-p=0.5")[0] == set(nucleus.tolist())
    assert len(first_tokens(model, capsys, "--temperature=1")[0]) > 50


@pytest.mark.parametrize("penalty", [None, 1.7])
def test_greedy_is_the_best_token_under_only_the_penalty_given(model, capsys, penalty):
    prompt = bytes(range(32, 127)).decode()
    line = [*model[1], f"--prompt={prompt}", "--max-new-tokens=12", "--json"]
    assert main([*line, *[f"--repetition-penalty={penalty}"] * bool(penalty)]) == 0
    tokens = list(prompt.encode())
    for _ in range(12):
        logits = model[0](torch.tensor([tokens])).logits[0, -1]
        logits[tokens] /= (penalty or 1) ** logits[tokens].sign()
        tokens.append(int(logits.argmax()))
    assert json.loads(capsys.readouterr().out)["token_ids"] == tokens[-12:]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--decoder=pcd:bta=1", "pcd has no option 'bta'; it has alpha, beta"),
        ("--top-p=0.9", "generate: top-k and top-p only affect sampling"),
        ("--temperature=nan", "--temperature is 'nan'"),
        ("--decoder=dola-low:repetition_penalty=2 --repetition-penalty=3", "give it once"),
    ],
)
def test_a_wrong_option_is_named(model, capsys, line, message):
    assert main([*model[1], "--prompt", "a", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_models_tokenizer_is_used_as_written_whatever_class_it_names(tmp_path):
    build("llama", vocab_size=260).save_pretrained(tmp_path)
    save_tokenizer(digit_triples(), tmp_path, tokenizer_class="GPT2Tokenizer")
    for path in tmp_path.glob("*/tokenizer*.json"):
        path.rename(tmp_path / path.name)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    tokenizer = load_model(str(tmp_path))[1]
    assert tokenizer.tokenize("1987") == ["198", "7"]
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<|endoftext|>", TEMPLATE)
