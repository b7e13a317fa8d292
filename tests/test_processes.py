import json
import socket

import psutil
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

import sffda
from sffda.data.captions import read_captions
from sffda.files import read_csv
from tests import shapes, tiny
from tests.helpers import MASKS, ROOT, column, load, load_whole, run

# Sums in another order round differently, and AdamW would magnify that where a gradient is all but zero.
TRAINING = {"batch_size": 9, "epochs": 2, "head_epochs": 2, "optimizer": "sgd", "learning_rate": 1e-3}
TRAINING["precision"] = "fp32"  # The launcher replaces the variable that the tests set.
PROGRAM = """
import atexit, json, os, pathlib, sys
import sffda.classifiers
from sffda import distributed
threads = lambda: [each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")]
atexit.register(lambda: "gloo" in str(threads()) and os._exit(3))  # One that outlives Python may abort the process.
from sffda.cli import main
assert distributed.count() == 2
for line in json.loads(sys.argv[1]):
    main(line)
"""


def launch(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = "--multi_gpu", "--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"
    variables = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    return run("-m", "accelerate.commands.launch", "--num_machines=1", *flags, *arguments, **variables)


def flags(options):
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def assert_same_run(folder, result):
    torch.testing.assert_close(load_whole(folder).state_dict(), result.model.state_dict(), atol=2e-4, rtol=1e-3)
    losses = json.loads((folder / "metrics.json").read_text())["losses"]
    torch.testing.assert_close(losses, result.metrics["losses"], atol=1e-4, rtol=1e-3)
    expected = [(row["file_name"], row["label"]) for row in result.predictions]
    assert read_csv(folder / "predictions.csv", ("file_name", "label")) == expected and len(expected) == 41


@pytest.fixture
def odd(tmp_path):
    shapes.write_folder(tmp_path / "photos", 41)
    (tmp_path / "photos/triangle/broken.png").touch()
    return tmp_path / "photos"


def test_the_recipe_in_two_processes_gives_the_weights_of_one(clip, odd, tmp_path):
    options = {"model": clip, "captions": odd.with_suffix(".jsonl"), **TRAINING}
    done = launch(ROOT / "recipes/dssg.py", odd, "--output", tmp_path / "out", *flags(options))
    assert done.stdout.count("Saved to") == 1
    result = sffda.adapt(odd, method="dssg-pac", **options)
    assert_same_run(tmp_path / "out", result)
    assert (load(tmp_path / "out").prototypes - load_zero_shot(clip).prototypes).abs().max() > 1e-2


def load_zero_shot(backbone):
    return sffda.SffdaForImageClassification.from_backbone(backbone, shapes.SHAPES)


def test_every_command_in_two_processes_gives_the_result_of_one(
    backbones, captioner, source, odd, tmp_path, monkeypatch
):
    captioned = {"captions": odd.with_suffix(".jsonl"), **TRAINING}
    rates = {"learning_rate": 1e-4, "head_learning_rate": 1e-4}
    runs = {
        "default": captioned | {"second_model": tiny.write_dinov2(tmp_path / "dino")},
        "accumulated": captioned | {"method": "dssg", "train": "lora", "gradient_accumulation_steps": 2},
        "dpc": TRAINING | MASKS | rates | {"method": "dpc", "source_model": source},
    }
    model = backbones["siglip"]
    lines = [["adapt", odd, "--model", model, "--output", tmp_path / name, *flags(each)] for name, each in runs.items()]
    lines.append(["caption", odd, "--captioner", captioner, "--precision=fp32", "--output", tmp_path / "made.jsonl"])
    lines.append(["predict", tmp_path / "default", odd / "circle", "--precision=fp32", "--output", tmp_path / "p.csv"])
    (tmp_path / "program.py").write_text(PROGRAM)
    launch(tmp_path / "program.py", json.dumps(lines, default=str))

    monkeypatch.setenv("SFFDA_CACHE", str(tmp_path / "other cache"))
    for name, options in runs.items():
        assert_same_run(tmp_path / name, sffda.adapt(odd, model=model, **options))
    assert read_captions(tmp_path / "made.jsonl") == [
        tuple(row.values()) for row in sffda.caption(odd, captioner=captioner)
    ]
    alone = sffda.predict(tmp_path / "default", odd / "circle")
    assert read_csv(tmp_path / "p.csv", ["label"]) == [(label,) for label in column(alone, "label")]


THREADS = (
    "import torch\nfrom sffda.cli.process import prepare_process\nprepare_process()\nprint(torch.get_num_threads())"
)


def test_a_plain_launch_uses_all_cores_unless_the_user_said_otherwise(tmp_path):
    (tmp_path / "threads.py").write_text(THREADS)
    line = "-m", "accelerate.commands.launch", "--num_processes=1", tmp_path / "threads.py"
    cores = min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))
    assert [int(run(*line, OMP_NUM_THREADS=threads).stdout) for threads in (None, 1)] == [cores, 1]


def test_the_trainer_works_after_the_callers_own_accelerator(clip, dataset):
    def losses():
        args = sffda.TrainingArguments(epochs=1, head_epochs=0, precision="fp32")
        return sffda.Trainer(load_zero_shot(clip), sffda.DSSG(), args, train_dataset=dataset).train()

    expected = losses()
    try:
        AcceleratorState._reset_state(reset_partial_state=True)
        Accelerator(mixed_precision="bf16")
        assert losses() == expected
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
