"""`pretrain eval`, against the same sums done by hand on whole logits."""

import json
import math
import resource
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from scipy import stats

from data_prep.builtin import facts
from pretrain.cli.main import main
from pretrain.decoding import PCD, prefill
from pretrain.evaluation.tasks import perplexity
from pretrain.evaluation.tasks.corpus import documents, held_out
from pretrain.evaluation.tasks.inside import look_inside
from pretrain.runs.evaluations import without_cost
from pretrain.runs.rows import read_rows
from tests.pretrain.decoding.tiny import build, byte_tokenizer


def run(model, out, *options, status=0):
    assert main(["eval", model, f"--out={out}", *options]) == status
    files = (Path(out, f"{name}.jsonl") for name in ("results", "samples"))
    return [list(map(without_cost, read_rows(path))) for path in files]


def ids(text):
    return torch.tensor([list(text.encode())])


@pytest.mark.parametrize("kind", ["fox+qdecay", "gemma2"])
def test_perplexity_is_of_the_same_targets_at_every_length(
    saved, texts, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(prefill, "CHUNK_LOGITS", 20_000)
    monkeypatch.setattr(prefill, "CHUNK_TOKENS", 200)
    changes = {"max_position_embeddings": 64}
    options = ["--task=perplexity", "--lengths=32,300", "--samples=3", f"--corpus={texts}"]
    results, samples = run(saved(kind, **changes), tmp_path, *options)
    whole = (ids(path.read_text())[0] for path in sorted(texts.iterdir()))
    stretches = torch.stack([tokens[:300] for tokens in whole if len(tokens) >= 300][:3])
    for row in results:
        tokens = stretches[:, -row["length"] :]
        logits = build(kind, **changes)(tokens).logits[:, :-1]
        losses = torch.nn.functional.cross_entropy(logits.mT, tokens[:, 1:], reduction="none")
        assert row["score"] == pytest.approx(losses[:, -16:].mean().exp().item(), rel=1e-4)
        assert row["by_position"]["32"] == pytest.approx(
            losses[:, 15:31].mean().exp().item(), rel=1e-4
        )
        assert row["low"] < row["score"] < row["high"]
    assert [row["prompt_tokens"] for row in samples] == [32] * 3 + [300] * 3
    assert [row["answers"] for row in samples[:3]] == [row["answers"] for row in samples[3:]]


def test_perplexity_is_of_held_out_text_and_its_interval_is_over_documents(saved, texts, tmp_path):
    model, line = saved("nope"), ["--task=perplexity,perplexity:inside", "--lengths=32"]
    books = [path.read_text() for path in sorted(texts.iterdir()) if path.stat().st_size > 999]
    for name, text in zip(("train/a", "test/a", "test/b", "test/c"), books, strict=False):
        (tmp_path / "books" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "books" / f"{name}.txt").write_text(text)
    line += ["--samples=6"]
    (result, _), samples = run(model, tmp_path / "all", *line, f"--corpus={tmp_path}/books")
    assert [x["prompt"] + x["answers"][0] for x in samples[:6]] == [
        text[n : n + 32] for n in (0, 32) for text in books[1:4]
    ]
    means = [(samples[n]["score"] + samples[n + 3]["score"]) / 2 for n in range(3)]
    expected = map(math.exp, stats.ttest_1samp(means, 0).confidence_interval())
    assert [result["low"], result["high"]] == pytest.approx(list(expected))

    results, _ = run(model, tmp_path / "one", *line, f"--corpus={tmp_path}/books/test/a.txt")
    assert [(x["samples"], x["documents"], x["low"]) for x in results] == [(6, 1, None)] * 2


@pytest.mark.parametrize(
    "layout",  # the files with a plus are scored
    [
        "train.jsonl +validation.jsonl test.jsonl README.md",
        "train/0.jsonl +test/0.jsonl +test/1.jsonl README.md",
        "train.jsonl +Dev.jsonl eval.jsonl",
        "+a.jsonl +test.jsonl",
    ],
)
def test_which_split_is_scored(tmp_path, layout):
    for name in layout.split():
        (path := tmp_path / name.removeprefix("+")).parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"text": name}))
    assert list(documents([held_out(str(tmp_path))])) == [x for x in layout.split() if "+" in x]


@pytest.mark.quick
def test_likelihood_salience_and_generation_with_and_without_pcd(saved, tmp_path):
    """The model has 64 positions, and no prompt is cut to them."""
    model = build("llama", max_position_embeddings=64)
    options = ["--task=needle,needle:likelihood,salience", "--lengths=400", "--samples=3"]
    options += ["--decoder=greedy", "--decoder=pcd:gamma=257/30"]
    folder = saved("llama", max_position_embeddings=64)
    Path(folder, "generation_config.json").write_text('{"repetition_penalty": 2.0}')
    results, samples = run(folder, tmp_path, *options)
    assert (len(results), len(samples)) == (9, 27)
    for row in samples:
        decoder = PCD(beta=0) if row["decoder"] == "greedy" else PCD(gamma=int(row["decoder"][10:]))
        prompt, (answer,) = ids(row["prompt"]), row["answers"]
        assert 250 < prompt.shape[1] == row["prompt_tokens"] <= 400
        if row["task"] == "needle":
            new = decoder.generate(model, prompt, max_new_tokens=12)[0, prompt.shape[1] :]
            assert row["output"] == byte_tokenizer().decode(new, skip_special_tokens=True)
        elif row["task"] == "salience":
            standard, contrasted = (
                x[0, -1] for x in decoder.logits(model, input_ids=ids(row["prompt"] + ' "'))
            )
            logits = contrasted if contrasted[ord(answer[0])].isfinite() else standard
            assert 1 / row["score"] == pytest.approx(1 + (logits > logits[ord(answer[0])]).sum())
        else:
            logits = decoder.logits(model, input_ids=ids(f"{row['prompt']} {answer}")).contrasted
            total = logits[0, -8:-1].log_softmax(-1)[range(7), ids(answer)[0]].sum().item()
            assert row["score"] == pytest.approx(100 * math.exp(total), rel=1e-3, abs=0)
    greedy, pcd = (
        row for row in results if row["task"] == "salience" and "30" not in row["decoder"]
    )
    assert pcd["gain"]["score"] == pytest.approx(pcd["score"] - greedy["score"])
    assert results[0]["by_depth"] == {"0.0": 0, "0.5": 0, "1.0": 0}


@pytest.mark.parametrize("line", ["--task=needle,kv", "--task=needle --temperature=1 --top-p=0.9"])
def test_parts_kills_and_batch_sizes_change_nothing(saved, tmp_path, capsys, line):
    model, options = saved("rope+gape"), [*line.split(), "--lengths=400,512", "--samples=5"]
    expected = run(model, tmp_path / "whole", *options, "--batch-tokens=1")
    run(model, tmp_path / "parts", *options, "--part=1/3")
    (part,) = tmp_path.glob("parts/part-*")
    part.write_bytes(part.read_bytes()[:-40])
    run(model, tmp_path / "parts", *options, "--samples=2")
    results, samples = run(model, tmp_path / "parts", *options)
    assert results == expected[0]
    assert sorted(map(json.dumps, samples)) == sorted(map(json.dumps, expected[1]))
    assert not list(tmp_path.glob("parts/part-*"))

    run(model, tmp_path / "parts", *options, "--seed=1", status=2)
    run(saved("alibi"), tmp_path / "parts", *options, status=2)
    errors = capsys.readouterr().err
    assert "with another seed" in errors
    assert "with another model" in errors


def test_two_devices_share_the_work(saved, tmp_path, capsys):
    options = ["--task=needle", "--lengths=256", "--samples=4", "--devices=2"]
    _, samples = run(saved("alibi"), tmp_path, *options)
    assert sorted(row["index"] for row in samples) == [0, 1, 2, 3]


def test_a_floor_under_the_gate(saved, tmp_path):
    model, options = saved("alibi+qdecay"), ["--task=inside", "--lengths=256", "--samples=1"]
    (free,), _ = run(model, tmp_path / "free", *options)
    (floored,), _ = run(model, tmp_path / "floored", *options, "--gate-floor=0.5")
    assert torch.tensor(free["off"]).max() > 0 == torch.tensor(floored["off"]).max()
    assert min(floored["tokens"]["gate"]) >= 0.5
    assert floored["gate_floor"] == 0.5

    own = saved("alibi+qdecay", encoding_options={"qdecay": {"floor": 0.5}})
    (lowered,), _ = run(own, tmp_path / "lowered", *options, "--gate-floor=0.1")
    assert lowered["tokens"]["gate"] == floored["tokens"]["gate"]


def test_facts_of_another_generator_need_another_folder(saved, tmp_path, monkeypatch, capsys):
    model, options = saved("nope"), ["--task=facts", "--lengths=64", "--samples=2"]
    run(model, tmp_path, *options)
    monkeypatch.setattr(facts, "VERSION", facts.VERSION + 1)
    run(model, tmp_path, *options, status=2)
    assert "another source of text for facts" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["llama", "mistral", "rope"])
def test_inside_is_what_the_whole_attention_matrix_says(kind):
    """Our `rope` is a Llama, so the stock model with its weights is the reference for it too."""
    text = "filler " * 12 + "The key is 47." + " more" * 6
    changes = {"sliding_window": 50} if kind == "mistral" else {}
    model, reference = (
        build(kind, **changes),
        build(
            kind.replace("rope", "llama"), rms_norm_eps=1e-5 if kind == "rope" else 1e-6, **changes
        ),
    )
    reference.load_state_dict(model.state_dict())
    reference.set_attn_implementation("eager")
    whole = torch.cat(reference(ids(text), output_attentions=True).attentions)
    found = look_inside(model, byte_tokenizer(), ids(text)[0].tolist(), "The key is 47.", True)
    rows = torch.linspace(0, 127, 33)[1:].round().long()
    expected = {
        "entropy": torch.special.entr(whole[:, :, rows]).sum(-1).mean(-1),
        "needle_mass": whole[:, :, -1, 84:98].sum(-1),
        "maps": whole[:, :, rows].mean(1).unflatten(-1, (32, 4)).sum(-1),
    }
    for name, values in expected.items():
        torch.testing.assert_close(torch.tensor(found[name]), values, atol=2e-4, rtol=0)


@pytest.mark.parametrize("kind", ["alibi+qdecay", "llama"])
def test_no_tensor_is_quadratic_in_the_length(kind):
    model, tokens = build(kind), list(b"0123456789abcdef" * 256)
    with torch.profiler.profile(profile_memory=True) as profile:
        look_inside(model, byte_tokenizer(), tokens, "", True)
        perplexity.token_losses(model, [tokens])
    assert max(event.self_cpu_memory_usage for event in profile.events()) < len(tokens) ** 2


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", "--task=niah --lengths=1k", "there is no task 'niah'"),
        ("llama", "--task=kv --lengths=4x", "--lengths is '4x', but should be a valid integer"),
        ("llama", "--task=kv", "give --lengths"),
        ("llama", "--task=kv --lengths=1k,100", "kv needs at least"),
        ("llama", "--task=kv --lengths=1k --chat", "has no chat template"),
        ("llama", "--task=kv --lengths=1k --gate-floor=1", "is for QDecay"),
        ("llama", "--task=perplexity --lengths=64k --corpus={texts}", "the longest has 6,0"),
        ("llama", "--task=qa_1 --lengths=1k --squad={texts}/abc.py", "--squad: cannot read"),
        ("nope", "--task=kv --lengths=1k --decoder=pcd", "nothing to contrast"),
        ("llama", "--task=kv --lengths=1k --top-k=5", "give a temperature above 0"),
        ("llama", "--task=kv --lengths=1k --temperature=1 --top-p=2", "--top-p is '2'"),
        ("llama", "--task=salience --lengths=1k --temperature=1", "no task generates text"),
        ("llama", "--task=kv --lengths=1k --device-map=cpu", "cannot read 'cpu'; give auto"),
        ("gpt2", "--task=kv --lengths=2k", "has 1,024 positions"),
    ],
)
def test_what_cannot_be_run_is_refused_before_any_work(
    saved, texts, tmp_path, capsys, kind, options, message
):
    run(saved(kind), tmp_path / "out", *options.format(texts=texts).split(), status=2)
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_an_updated_hub_model_needs_another_folder(saved, tmp_path, monkeypatch, capsys):
    """The cache is laid out as a download leaves it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository, options = tmp_path / "models--me--mine", ["--task=needle", "--lengths=200"]
    (repository / "refs").mkdir(parents=True)

    def download(commit):
        shutil.copytree(saved("llama"), repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)

    download("a" * 40)
    (result,), _ = run("me/mine", tmp_path / "out", *options, "--samples=2")
    assert result["revision"] == "a" * 40
    download("b" * 40)
    run("me/mine", tmp_path / "out", *options, "--samples=1", status=2)
    assert "with another model" in capsys.readouterr().err


def test_a_full_disk_names_the_file_and_loses_nothing(saved, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # an import would leave half a file
    model, options = saved("llama"), ["--task=needle:likelihood", "--lengths=400", "--samples=9"]
    expected = run(model, tmp_path / "whole", *options)
    report = ["report", f"{tmp_path}/whole", f"--out={tmp_path}/report.html"]
    assert main(report) == 0
    page = (tmp_path / "report.html").read_bytes()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        for size, name in ((10, "evaluation.json"), (2000, "samples.jsonl")):
            resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
            run(model, tmp_path / "out", *options, status=2)
            assert f"write {tmp_path}/out/{name}: File too large" in capsys.readouterr().err
        assert main(report) == 2
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert f"cannot write {tmp_path}/report.html" in capsys.readouterr().err
    assert (tmp_path / "report.html").read_bytes() == page
    assert run(model, tmp_path / "out", *options)[0][0]["score"] == pytest.approx(
        expected[0][0]["score"], rel=1e-3, abs=0
    )


def test_a_folder_takes_more_work_but_not_an_edited_model(saved, texts, tmp_path, capsys):
    model, options = saved("nope"), ["--task=perplexity", "--lengths=400", f"--corpus={texts}"]
    run(model, tmp_path, *options, "--samples=2")
    run(model, tmp_path, *options, "--samples=3")
    results, _ = run(
        model, tmp_path, "--task=salience", "--lengths=400", "--samples=1", "--skip-impossible"
    )
    assert [(x["decoder"], x.get("samples")) for x in results] == [
        ("greedy", 3),
        ("greedy", 1),
        ("pcd", None),
    ]
    run(model, tmp_path, *options, "--lengths=64", status=2)
    assert "another corpus or range of lengths for perplexity" in capsys.readouterr().err
    with Path(model, "config.json").open("a") as file:
        file.write("\n")
    run(model, tmp_path, *options, status=2)
    assert "another model" in capsys.readouterr().err
