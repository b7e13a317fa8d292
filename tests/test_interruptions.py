import json
import random
import shutil
import signal

import pytest
import torch

import sffda
from sffda.files import read_csv
from sffda.methods.dssg.objective import DSSG
from sffda.training import trainer
from sffda.training.optimization import Optimization
from tests import killing
from tests.helpers import MASKS, column, load_whole, same_weights

RESULTS = ("model.safetensors", "predictions.csv", "captions.jsonl", "README.md", "config.json")


def test_killed_at_ten_random_moments(clip, captioner, photos, tmp_path):
    def line(folder):
        folder.mkdir(exist_ok=True)
        training = "--method=dssg-pac", "--batch-size=8", "--head-epochs=3", "--precision=bf16", "--caption-tokens=8"
        return "adapt", photos, "--model", clip, "--captioner", captioner, *training, "--output", folder / "out"

    whole = tmp_path / "whole"
    assert killing.run(line(whole), whole) == 0
    writes, rng, moments = json.loads((whole / "writes.json").read_text()), random.Random(0), []
    for stage, count in {"cache/captions": 2, "cache/activations": 2, "training-": 3, "staging": 1, "ready": 2}.items():
        moments += rng.sample([at for at, path in enumerate(writes) if stage in path], count)
    for moment in moments:
        folder = tmp_path / str(moment)
        assert killing.run(line(folder), folder, kill_at=moment) == -signal.SIGKILL
        assert killing.run(line(folder), folder) == 0
        assert [
            name for name in RESULTS if (folder / "out" / name).read_bytes() != (whole / "out" / name).read_bytes()
        ] == []
        assert len(json.loads((folder / "writes.json").read_text())) < len(writes) or moment < 3  # Work was kept.
        assert not (folder / "out/.sffda").exists()


@pytest.mark.parametrize("arguments", [["--method=dssg-pac"], ["--method=graph-mixture"]], ids=["training", "saving"])
def test_a_full_disk_is_one_line_and_spares_the_earlier_result(clip, photos, captions, tmp_path, arguments):
    sffda.adapt(photos, model=clip, method="zero-shot", output=tmp_path / "out")
    before = (tmp_path / "out/model.safetensors").read_bytes()
    line = (
        "adapt",
        photos,
        "--captions",
        captions,
        "--model",
        clip,
        "--output",
        tmp_path / "out",
        "--overwrite",
        *arguments,
    )
    assert killing.run(line, tmp_path, max_file_size=100_000) == 1
    message = (tmp_path / "stderr").read_text()
    assert "Traceback" not in message and "File too large" in message and str(tmp_path / "out") in message
    assert (tmp_path / "out/model.safetensors").read_bytes() == before
    assert killing.run(line, tmp_path) == 0
    unbroken = sffda.adapt(photos, captions=captions, model=clip, method=arguments[0].partition("=")[2])
    assert same_weights(load_whole(tmp_path / "out"), unbroken.model)


def test_a_killed_predict_spares_its_file_and_continues(clip, photos, tmp_path):
    (tmp_path / "p.csv").write_text(earlier := "file_name,label,score,head,runner_up\n")
    line = "predict", clip, photos, "--output", tmp_path / "p.csv"
    assert killing.run(line, tmp_path, kill_at=3) == -signal.SIGKILL
    assert (tmp_path / "p.csv").read_text() == earlier
    assert killing.run(line, tmp_path) == 0
    assert sum(path.endswith("-shard") for path in json.loads((tmp_path / "writes.json").read_text())) == 1  # of two
    assert read_csv(tmp_path / "p.csv", ["score"]) == [
        (str(score),) for score in column(sffda.predict(clip, photos), "score")
    ]


@pytest.fixture
def steps(monkeypatch):
    """The steps that have been taken. `interrupt` presses Ctrl-C at the eighth."""
    step = Optimization.set_rates

    class Steps(list):
        stop = None

        def interrupt(self, *arguments, **options):
            self.stop = 7
            with pytest.raises(KeyboardInterrupt):
                sffda.adapt(*arguments, **options)
            self.stop = None
            self.clear()

    def counted(self, number, steps):
        if number == taken.stop:
            raise KeyboardInterrupt
        taken.append(number)
        step(self, number, steps)

    taken = Steps()
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(Optimization, "set_rates", counted)
    return taken


@pytest.mark.parametrize(
    "options",
    [
        {"method": "dssg-pac"},
        {"method": "dssg-pl", "train": "full", "epochs": 3, "evaluate_every": 1},
        {"method": "pac-residual-cross", "train": "lora", "precision": "fp16"},
        {"method": "pac-momentum", "gradient_accumulation_steps": 2, "epochs": 5},
        MASKS | {"method": "dpc", "epochs": 3, "learning_rate": 1e-6, "head_learning_rate": 1e-5},
    ],
    ids=lambda options: options["method"],
)
def test_ctrl_c_and_the_same_call_end_with_the_same_weights(clip, source, photos, captions, tmp_path, steps, options):
    options = options | {"model": clip, "captions": captions, "batch_size": 8}
    options |= {"source_model": source} if options.get("method") == "dpc" else {}
    steps.interrupt(photos, output=tmp_path, **options)
    continued = sffda.adapt(photos, output=tmp_path, **options)
    assert steps[0] == 7
    unbroken = sffda.adapt(photos, **options)
    assert same_weights(continued.model, unbroken.model)
    assert all(continued.metrics.get(name) == unbroken.metrics.get(name) for name in ("losses", "curves", "epochs"))


@pytest.fixture
def unfinished(clip, photos, captions, tmp_path, steps):
    shutil.copytree(photos, tmp_path / "photos")
    shutil.copy(captions, tmp_path / "captions.jsonl")
    options = {"data": tmp_path / "photos", "captions": tmp_path / "captions.jsonl", "model": clip, "batch_size": 8}
    options |= {"method": "dssg-pac", "head_epochs": 0, "output": tmp_path / "out"}
    steps.interrupt(**options)
    return options


def test_photos_that_arrive_later_are_reported_and_left_out(unfinished, photos, tmp_path, steps):
    shutil.copytree(photos / "cross", tmp_path / "photos/alarm clock")
    result = sffda.adapt(**unfinished)
    assert steps[0] == 7 and len(result.metrics["arrived_later"]) == 10
    assert "10 images came after the run began" in result.summary()
    assert same_weights(result.model, sffda.adapt(**unfinished | {"data": photos, "output": None}).model)


CHANGES = {
    "a setting": lambda options: options.update(seed=1),
    "an image": lambda options: shutil.copy(options["data"] / "cross/001.png", options["data"] / "circle/000.png"),
    "a lost image": lambda options: (options["data"] / "cross/001.png").unlink(),
    "a caption": lambda options: options["captions"].write_text(
        options["captions"].read_text().replace("red", "blue", 1)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_and_never_continued_into(unfinished, steps, caplog, change):
    CHANGES[change](unfinished)
    result = sffda.adapt(**unfinished)
    assert steps[0] == 0 and "Starting afresh" in caplog.text
    assert same_weights(result.model, sffda.adapt(**unfinished | {"output": None}).model)


def test_a_file_that_changes_during_training_is_noticed(clip, photos, captions, tmp_path, monkeypatch):
    shutil.copytree(photos, tmp_path / "photos")
    monkeypatch.setattr(
        DSSG, "prepare", lambda *_: shutil.copy(photos / "cross/001.png", tmp_path / "photos/circle/000.png")
    )
    with pytest.raises(sffda.UserError, match="it changed during the run"):
        sffda.adapt(tmp_path / "photos", captions=captions, model=clip, method="dssg", train="full", batch_size=8)


def test_running_out_of_memory_names_the_setting(clip, photos, captions, monkeypatch):
    monkeypatch.setattr(DSSG, "forward", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(sffda.UserError, match=r"^Out of memory\. .*--batch-size\.$"):
        sffda.adapt(photos, captions=captions, model=clip, method="dssg-pac")
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 1000}))
    with pytest.raises(sffda.UserError, match=r"^A step needs over .*--activation-checkpointing"):
        sffda.adapt(photos, captions=captions, model=clip, method="dssg-pac")
