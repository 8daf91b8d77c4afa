import pytest

from data_prep.dataset import Dataset
from pretrain.checkpoint.finding import latest_checkpoint
from pretrain.cli.main import main
from pretrain.config.files import shipped
from pretrain.planning import disk
from pretrain.planning.plan import make_plan
from pretrain.planning.rates import Rates
from pretrain.planning.traffic import traffic
from pretrain.runs.loading import load_config
from pretrain.training.preflight import preflight
from tests.pretrain.small_runs import in_layout, metrics_of, new_trainer, small_config

pytestmark = pytest.mark.quick


def test_the_plan_counts_what_a_run_writes(data, tmp_path):
    keys = ["model.encoding=rope+gape", "model.qkv_bias=true", "model.width=128", "train.steps=7"]
    keys += ["checkpoint.every=2", "checkpoint.milestone_every=3", "parallel.data=2"]
    config = small_config(data, tmp_path, *keys, "checkpoint.milestone_weights_only=true")
    in_layout(metrics_of, [config])
    plan, checkpoint = make_plan(config), latest_checkpoint(tmp_path)
    assert plan.model.parameters == sum(checkpoint.read(x).numel() for x in checkpoint.names())
    sizes = [x.stat().st_size for x in tmp_path.glob("checkpoints/**/*") if x.is_file()]
    assert disk.all_checkpoints(plan.model, config) == (pytest.approx(sum(sizes), 0.05), len(sizes))


def bytes_sent(config):
    """What gloo wrote to its sockets in one step."""

    def written():
        with open("/proc/self/io") as file:  # noqa: PTH123
            return int(dict(line.split(": ") for line in file)["wchar"])

    trainer = new_trainer(config)
    trainer.train_step()
    before = written()
    trainer.train_step()
    return written() - before


def test_the_plan_counts_what_a_rank_sends(data, tmp_path):
    keys = ["model.width=128", "model.mlp_width=256", "train.micro_batch=2", "train.dtype=float32"]
    layouts = [
        "parallel.data=2 parallel.zero=2",
        "parallel.context=2 parallel.zero=1",
        "parallel.pipeline=2",
    ]
    ring = "parallel.context=2 parallel.zero=1 train.only_gates=true train.recompute"
    layouts += [f"{ring}=true", f"{ring}=keep_attention"]
    layouts += [f"{ring}=false parallel.context_method=all_to_all"]
    runs = [small_config(data, tmp_path, *keys, *layout.split()) for layout in layouts]
    for config, sent in zip(runs, in_layout(bytes_sent, runs), strict=True):
        limit = 0.05 if config.train.only_gates else 0.2  # the ring is then all that is sent
        assert sum(traffic(make_plan(config).model, config)) == pytest.approx(sent, rel=limit)


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [("125m", 124e6), ("360m", 360e6), ("1.3b", 1.3e9), ("8b", 7.4e9), ("study-360m", 360e6)],
)
def test_presets_have_their_sizes(preset, parameters):
    assert make_plan(load_config(preset)).model.parameters == pytest.approx(parameters, rel=0.02)


@pytest.mark.parametrize("preset", shipped())
def test_every_preset_is_planned_with_a_margin_and_a_gpus_near_its_best_layout(preset):
    plan = make_plan(load_config(preset))
    assert plan.on_gpu.total <= 0.8 * 80e9
    if "H100" in shipped()[preset].read_text():
        estimator = plan.estimator(Rates())
        best = estimator.fitting_layouts(plan.config, plan.config.parallel.ranks)[0]
        own = estimator.assess(plan.config).time
        assert own.total <= 1.1 * best.time.total and own.host == 0


def test_epochs_allow_for_best_fit_s_padding(data, tmp_path, capsys):
    keys = [f"data.path={data}", f"run_dir={tmp_path}", "data.packing=best_fit"]
    keys += ["data.min_length=100", "train.seq_len=512"]
    config = load_config("tiny", keys)
    mix = preflight(config).mix
    count = mix.windows[0].count
    tokens = sum(len(mix.read(number).tokens) for number in range(count))
    epochs, padding = (
        config.train.steps * config.train.global_batch / count,
        1 - tokens / count / 512,
    )
    assert padding > 0.1
    assert main(["plan", "tiny", *keys]) == 0
    assert (
        f"{epochs:.3g} epochs of {tokens:,}, with {padding:.2%} padding" in capsys.readouterr().out
    )


def test_epochs_count_only_the_documents_within_max_length(data, tmp_path, capsys):
    dataset = Dataset(data)
    tokens = dataset.tokens("train") - dataset.tokens("train", 101)
    assert 0 < tokens < dataset.tokens("train")
    keys = [f"data.path={data}", f"run_dir={tmp_path}", "data.max_length=100"]
    assert main(["plan", "tiny", *keys]) == 0
    assert f"epochs of {tokens:,}" in capsys.readouterr().out


def test_each_layout_offered_can_be_pasted(data, tmp_path, capsys):
    keys = [f"data.path={data}", f"run_dir={tmp_path}"]
    assert main(["plan", "tiny", *keys, "--gpus", "8"]) == 0
    output = capsys.readouterr().out
    assert "data: 100.0%, 409,600 tokens; 36.9 epochs of 11,094" in output
    rows = output.split("idle  keys\n")[1].splitlines()
    milliseconds = [float(row.split(" ms ")[0]) for row in rows]
    assert len(rows) > 3 and milliseconds == sorted(milliseconds)
    for row in rows:
        assert preflight(load_config("tiny", keys + row.split()[5:])).config.parallel.ranks == 8
    config = load_config("64k-64xh100")
    assert not make_plan(config).estimator(Rates()).fitting_layouts(config, 1)
