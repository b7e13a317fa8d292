import csv
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard
from PIL import Image

import sffda
from sffda.files import read_csv
from sffda.run import task
from sffda.run.folder import claim
from sffda.run.result import Result
from tests.helpers import ROOT, column, command, load, same_weights
from tests.shapes import SHAPES


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def adapted(backbone, photos, captions, tmp_path):
    sffda.adapt(photos, captions=captions, model=backbone, method="dssg-pac", output=tmp_path / "out")
    return tmp_path / "out"


def test_the_recipe_writes_a_checkpoint_that_classifies(clip, photos, captions, tmp_path):
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--num_processes=1", ROOT / "recipes/dssg.py"]
    done = subprocess.run(
        [*launch, photos, "--captions", captions, "--model", clip, "--output", tmp_path],
        capture_output=True,
        text=True,
        check=True,
    )
    assert re.search(r"Estimate .* GB", done.stderr)
    assert re.search(r"zero-shot +\d.*\nimage-only +\d.*\nstudent +\d", done.stdout)
    files = {"config.json", "model.safetensors", "preprocessor_config.json", "tokenizer.json", "modeling_sffda.py"}
    assert files | {"README.md", "run.yaml", "metrics.json", "predictions.csv"} <= {f.name for f in tmp_path.iterdir()}
    assert yaml.safe_load((tmp_path / "run.yaml").read_text())["decided"]["method"] == "dssg-pac"
    assert ModelCard.load(tmp_path / "README.md").data.eval_results

    model, first = load(tmp_path), sffda.predict(tmp_path, photos)[0]
    inputs = model.image_processor(Image.open(photos / first["file_name"]), return_tensors="pt")
    score, label = model(**inputs).logits[0].softmax(dim=0).max(dim=0)
    assert (model.class_names[label], score.item()) == (first["label"], pytest.approx(first["score"], abs=1e-3))


def test_predict_and_evaluate_repeat_the_run(adapted, photos, captions, tmp_path, capsys):
    command("predict", adapted, photos, "--captions", captions, "--output", tmp_path / "p.csv")
    ours, runs = table(tmp_path / "p.csv"), table(adapted / "predictions.csv")
    assert list(runs[0]) == ["file_name", "label", "score", "head", "runner_up", "zero_shot"]
    for name in ("file_name", "label", "head", "runner_up"):
        assert column(ours, name) == column(runs, name)

    command("evaluate", adapted, photos, "--captions", captions)
    heads = json.loads(capsys.readouterr().out)["heads"]
    saved = json.loads((adapted / "metrics.json").read_text())["heads"]
    assert [(name, head["accuracy"]) for name, head in heads.items()] == [
        (name, saved[name]["accuracy"]) for name in ("image-only", "student")
    ]
    right = sum(row["file_name"].startswith(row["label"]) for row in runs)
    assert heads["student"]["accuracy"] == 100 * right / len(runs)


def test_a_run_replays_from_its_yaml(backbone, photos, captions, tmp_path, monkeypatch):
    monkeypatch.chdir(photos.parent)
    flags = "--method", "dssg", "--seed", 5, "--epochs", 2, "--learning-rate", "3e-4", "--contrastive-weight", 1
    command("adapt", "photos", "--captions", captions.name, "--model", backbone, *flags, "--output", tmp_path / "a")
    monkeypatch.chdir(tmp_path)
    command("adapt", "--config", "a/run.yaml", "--output", "b")
    command("adapt", "--config", "a/run.yaml", "--output", "c", "--seed", 6)
    assert same_weights(load("a"), load("b"))
    assert not same_weights(load("a"), load("c"))


OPTIONS = {
    "template": "a photo of a {}",
    "train": "full",
    "tail_blocks": 1,
    "epochs": 2,
    "max_steps": 1,
    "head_epochs": 0,
    "batch_size": 8,
    "optimizer": "sgd",
    "learning_rate": 1e-4,
    "head_learning_rate": 1e-3,
    "rate_decay": "inverse",
    "weight_decay": 0.5,
    "augmentation": "flip",
    "precision": "bf16",
    "seed": 1,
    "gradient_accumulation_steps": 2,
    "anchor_stream": False,
    "caption_stream": False,
    "distillation_teacher": "static",
    "calibration_interval": 2,
    "contrastive_weight": 1,
    "self_training_weight": 1,
    "distillation_weight": 1,
    "confidence_threshold": 0.1,
    "loss_form": "paper",
}


def test_every_option_has_an_effect(clip, photos, captions):
    common = {
        "model": clip,
        "captions": captions,
        "method": "dssg-pac",
        "epochs": 3,
        "head_epochs": 1,
        "batch_size": 16,
    }
    plain = sffda.adapt(photos, **common).model
    changed = {name: sffda.adapt(photos, **common | {name: value}).model for name, value in OPTIONS.items()}
    assert [name for name, model in changed.items() if same_weights(plain, model)] == []
    for name, context in {"lora_rank": {"train": "lora"}, "context_tokens": {"method": "dssg-pl"}}.items():
        assert not same_weights(*(sffda.adapt(photos, **common | context | {name: value}).model for value in (1, 2)))


def test_zero_shot_changes_nothing(backbone, new_model, photos):
    result = sffda.adapt(photos, model=backbone, method="zero-shot")
    assert same_weights(result.model.vlm, new_model().vlm)
    assert column(result.predictions, "label") == column(sffda.predict(backbone, photos), "label")


def test_without_data_the_demo_runs(clip, caplog):
    classes = {str(digit): f"{'red ' * (digit // 4)}{SHAPES[digit % 4]}" for digit in range(10)}
    with pytest.MonkeyPatch.context() as patch, caplog.at_level("INFO", "sffda"):
        patch.setattr(task.demo, "TEMPLATE", "a {}")
        patch.setattr(task.demo, "CLASSES", classes)
        result = sffda.adapt(model=clip, epochs=1)
    assert "this is the demo" in caplog.text
    assert result.run["decided"]["method"] == "dssg-pac"
    assert [result.metrics[count] for count in ("images", "captioned", "labelled")] == [200, 200, 200]


def test_spelling_and_order_of_class_names_do_not_matter(clip, photos):
    plain = sffda.adapt(photos, model=clip, method="zero-shot", classes=[*SHAPES, "alarm clock"])
    names = ["ALARM-CLOCK", *(shape.title() for shape in reversed(SHAPES))]
    other = sffda.adapt(photos, model=clip, method="zero-shot", classes=",".join(names))
    assert other.metrics["heads"]["image-only"]["accuracy"] == plain.metrics["heads"]["image-only"]["accuracy"]
    spelling = dict(zip(["alarm clock", *reversed(SHAPES)], names, strict=True))
    assert column(other.predictions, "label") == [spelling[label] for label in column(plain.predictions, "label")]


def test_broken_files_and_missing_captions_are_counted(clip, photos, captions, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    (tmp_path / "photos/circle/000.png").write_bytes(b"")
    (tmp_path / "photos/cross/001.png").write_bytes((photos / "cross/001.png").read_bytes()[:200])
    (tmp_path / "some.jsonl").write_text("\n".join(captions.read_text().split("\n")[:30]))
    options = {"model": clip, "captions": tmp_path / "some.jsonl", "method": "dssg-pac"}
    result = sffda.adapt(tmp_path / "photos", **options)
    assert list(result.metrics["skipped"]) == ["circle/000.png", "cross/001.png"]
    assert (result.metrics["images"], result.metrics["captioned"]) == (38, 28)
    assert column(result.predictions, "head").count("image-only") == 10

    for name in result.metrics["skipped"]:
        (tmp_path / "photos" / name).unlink()
    assert same_weights(result.model, sffda.adapt(tmp_path / "photos", **options).model)


def test_users_text_stays_text(clip, photos, tmp_path):
    (tmp_path / "flat").mkdir()
    shutil.copy(photos / "circle/000.png", tmp_path / "flat/=cmd().png")
    classes = {"=1+1": "circle", "<script>[x](y){}": "cross"}
    sffda.adapt(tmp_path / "flat", model=clip, classes=classes, method="zero-shot", output=tmp_path / "out")
    assert not any(cell.startswith("=") for cell in table(tmp_path / "out/predictions.csv")[0].values())
    assert read_csv(tmp_path / "out/predictions.csv", ["file_name"]) == [("=cmd().png",)]
    card = (tmp_path / "out/README.md").read_text()
    assert "<script>" not in card and "[x]" not in card and str(tmp_path.parent) not in card


MISTAKES = {
    "no/such/folder": "There is no",
    "{empty}": "Found no images",
    "{photos}/circle": "Found no class names",
    "{photos} --classes circle": "two or more names",
    "{photos} --classes Alarm_Clock,alarm-clock": "read the same",
    "{photos} --template photo": "no place for the class name",
    "{photos} --captions {stray}": "No caption in .* matches an image",
    "{photos} --captions missing.csv": "Cannot read",
    "{photos} --method dssg": "needs captions",
    "{photos} --method dsg": "Unknown method",
    "{photos} --epoch 3": "Did you mean '--epochs'",
    "{photos} --epochs 0": "'epochs' cannot be",
    "{photos} --train some": "invalid choice",
    "{photos} --config {config}": "Did you mean 'learning_rate'",
    "{photos} --method zero-shot --output {photos}": "holds other files",
    "--classes a,b": "no images",
}


@pytest.mark.parametrize("line", MISTAKES)
def test_a_mistake_is_one_line_before_any_download(line, photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(task, "load_backbone", None)
    monkeypatch.chdir(tmp_path)
    Path("empty").mkdir()
    Path("stray.json").write_text('{"other/1.jpg": "a dog"}')
    Path("config.yaml").write_text("learning_rat: 3e-6")
    with pytest.raises(SystemExit, match=MISTAKES[line]) as stop:
        command("adapt", *line.format(photos=photos, empty="empty", stray="stray.json", config="config.yaml").split())
    assert "\n" not in stop.value.code
    assert capsys.readouterr() == ("", "")
    assert not Path("sffda-output").exists()


def test_a_model_that_does_not_load_is_one_line(photos):
    with pytest.raises(sffda.UserError, match=r"^Cannot load the model 'no/model': [^\n]*$"):
        sffda.adapt(photos, model="no/model", method="zero-shot")


def test_a_finished_run_is_replaced_only_when_asked(clip, photos, tmp_path, monkeypatch):
    options = {"model": clip, "method": "zero-shot", "output": tmp_path}
    sffda.adapt(photos, **options)
    (tmp_path / "notes.txt").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(sffda.UserError, match="holds a finished run"):
        sffda.adapt(photos, **options)

    def fail(result, folder):
        (folder.staging / "config.json").write_text("{")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Result, "write", fail)
        sffda.adapt(photos, overwrite=True, **options)
    assert {file: file.read_bytes() for file in tmp_path.iterdir() if file.name != ".sffda"} == before

    sffda.adapt(photos, overwrite=True, classes=SHAPES[:2], **options)
    assert load(tmp_path).class_names == SHAPES[:2]
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(sffda.UserError, match="holds a finished run"):
        sffda.adapt(config=tmp_path / "run.yaml")


def test_two_runs_cannot_share_a_folder(clip, photos, tmp_path):
    with claim(tmp_path, "adapt", overwrite=False), pytest.raises(sffda.UserError, match="Another run"):
        sffda.adapt(photos, model=clip, method="zero-shot", output=tmp_path, overwrite=True)


def test_predict_replaces_only_earlier_predictions(clip, photos, tmp_path):
    for _ in range(2):
        command("predict", clip, photos, "--output", tmp_path / "p.csv")
    (tmp_path / "labels.csv").write_text("file_name,label\n")
    with pytest.raises(SystemExit, match="holds something else"):
        command("predict", clip, photos, "--output", tmp_path / "labels.csv")


@pytest.mark.parametrize("arguments", ["--help", "adapt --help", "adapt --epoch 3", "adapt --epochs many"])
def test_help_and_typing_errors_do_not_import_torch(arguments):
    done = subprocess.run([sys.executable, "-Ximporttime", "-m", "sffda", *arguments.split()], capture_output=True)
    assert b"sffda.cli" in done.stderr
    assert not re.search(rb"\| +torch$", done.stderr, re.MULTILINE)


def test_images_of_odd_shapes_and_modes_are_predicted(backbone, tmp_path):
    for index, (mode, size) in enumerate([("L", (1, 1)), ("RGB", (3, 50)), ("RGBA", (50, 1)), ("1", (3, 3))]):
        Image.new(mode, size, "white").save(tmp_path / f"{index}.png")
    rows = sffda.predict(backbone, tmp_path, classes=SHAPES)
    assert len(rows) == 4 and len({(row["label"], row["score"]) for row in rows}) == 1


def test_stretching_replaces_the_crop_and_is_saved(clip, tmp_path):
    image = Image.new("RGB", (96, 32), "white")
    image.paste("black", (0, 0, 30, 32))  # outside the middle square
    image.save(tmp_path / "wide.png")
    for resize, sees_it in (("backbone", False), ("stretch", True)):
        sffda.adapt(tmp_path / "wide.png", model=clip, classes=SHAPES, resize=resize, output=tmp_path / resize)
        assert (load(tmp_path / resize).image_processor(image).pixel_values[0].min() < 0) == sees_it
