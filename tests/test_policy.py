import json
import random
import shutil

import pytest

import sffda
from sffda.data.priors import read_prior
from sffda.errors import CollapseError
from sffda.files import format_csv, read_csv
from tests import shapes
from tests.helpers import column, fill_in, same_weights
from tests.shapes import SHAPES


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data") / "many"
    shapes.write_folder(folder, 160)
    return folder


def accuracies(result):
    return {name: head["accuracy"] for name, head in result.metrics["heads"].items()}


def test_without_captions_the_default_gains_and_its_head_works_on_new_images(backbone, many, tmp_path):
    result = sffda.adapt(many, model=backbone, output=tmp_path / "out")
    assert result.run["decided"]["method"] == "graph-mixture"
    assert set(column(result.predictions, "head")) == {"transductive"}
    assert accuracies(result)["transductive"] >= accuracies(result)["zero-shot"] + 5

    shapes.write_folder(tmp_path / "new", 80, seed=9)
    before, after = (sffda.evaluate(model, tmp_path / "new") for model in (backbone, tmp_path / "out"))
    assert after["heads"]["image-only"]["accuracy"] >= before["heads"]["image-only"]["accuracy"] + 5
    first = sffda.predict(tmp_path / "out", tmp_path / "new")[0]
    assert sffda.predict(tmp_path / "out", tmp_path / "new" / first["file_name"])[0]["label"] == first["label"]


def test_good_captions_inform_the_default_and_nothing_is_trained(backbone, new_model, many):
    plain = sffda.adapt(many, model=backbone)
    result = sffda.adapt(many, captions=many.with_suffix(".jsonl"), model=backbone)
    assert "captions: their fit" in result.summary()
    assert column(result.predictions, "score") != column(plain.predictions, "score")
    assert accuracies(result)["transductive"] >= accuracies(plain)["transductive"]
    assert same_weights(result.model.vlm, new_model().vlm)


def test_labels_do_not_reach_the_default(clip, many, tmp_path):
    rows = read_csv(write_captions_as_csv(many, tmp_path), ["file_name"])
    names = sorted(name for (name,) in rows)
    labels = [name.partition("/")[0] for name in names]
    results = []
    for version in (labels, random.Random(0).sample(labels, len(labels)), ["?"] * len(labels)):
        (tmp_path / "list.txt").write_text("\n".join(map(" ".join, zip(names, version, strict=True))))
        options = {"root": many, "classes": SHAPES, "captions": tmp_path / "captions.csv", "model": clip}
        results.append(sffda.adapt(tmp_path / "list.txt", **options))
    assert [result.metrics["labelled"] for result in results] == [160, 160, 0]
    assert all(same_weights(results[0].model, other.model) for other in results[1:])
    assert all(results[0].predictions == other.predictions for other in results[1:])


def write_captions_as_csv(folder, destination, shuffle=False):
    rows = [json.loads(line) for line in folder.with_suffix(".jsonl").read_text().split("\n")]
    texts = column(rows, "caption")
    texts = random.Random(0).sample(texts, len(texts)) if shuffle else texts
    (destination / "captions.csv").write_text(
        format_csv([row | {"caption": t} for row, t in zip(rows, texts, strict=True)])
    )
    return destination / "captions.csv"


def test_shuffled_captions_are_left_out(backbone, many, tmp_path):
    result = sffda.adapt(many, captions=write_captions_as_csv(many, tmp_path, shuffle=True), model=backbone)
    assert "do not clearly describe" in result.summary()
    assert column(result.predictions, "label") == column(sffda.adapt(many, model=backbone).predictions, "label")


def test_a_collapse_is_never_saved_as_a_success(backbone, many, tmp_path):
    options = {"captions": many.with_suffix(".jsonl"), "model": backbone, "learning_rate": 1.0}
    with pytest.raises(CollapseError, match="Lower --learning-rate"):
        sffda.adapt(many, method="dssg-pac", output=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_student_that_learned_nothing_is_left_out(clip, many):
    options = {"method": "dssg-pac", "max_steps": 1, "head_epochs": 0, "head_learning_rate": 1e-12}
    result = sffda.adapt(many, captions=many.with_suffix(".jsonl"), model=clip, **options)
    assert "student head was left out" in result.summary()
    assert set(column(result.predictions, "head")) == {"image-only"}


def test_a_named_method_gets_no_help(clip, photos, captions, dataset):
    model = sffda.SffdaForImageClassification.from_backbone(clip, SHAPES)
    sffda.Trainer(model, sffda.DSSG(anchors="pac"), train_dataset=dataset).train()
    assert same_weights(model, sffda.adapt(photos, captions=captions, model=clip, method="dssg-pac").model)


def test_classes_that_the_encoder_cannot_tell_apart_are_named_before_encoding(backbone, photos, cache):
    with pytest.raises(sffda.UserError, match="cannot tell apart '猫' and '狗'"):
        sffda.adapt(photos, model=backbone, classes=["circle", "猫", "狗"])
    assert not list(cache.glob("*/*/*"))


def test_a_prior_rules_out_absent_classes(clip, many, tmp_path):
    (tmp_path / "prior.csv").write_text("Label;Share\nCircle;50%\ncross;0\nsquare;50%\ntriangle;0")
    result = sffda.adapt(many, model=clip, class_prior=tmp_path / "prior.csv")
    assert set(column(result.predictions, "label")) == {"circle", "square"}
    with pytest.raises(sffda.UserError, match="takes no class prior"):
        sffda.adapt(many, model=clip, class_prior="uniform", method="zero-shot")


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"cat": 1}, "lacks 'dog'"),
        ({"cat": 1, "dogg": 1}, "Did you mean 'dog'"),
        ({"cat": 1, "CAT": 2, "dog": 1}, "twice"),
        ({"cat": -1, "dog": 1}, "not negative"),
        ({"cat": "half", "dog": 1}, "such as 0.25"),
        ({"cat": 0, "dog": 0}, "Every share"),
    ],
)
def test_a_bad_prior_is_explained(prior, message):
    with pytest.raises(sffda.UserError, match=message):
        read_prior(prior, ["cat", "dog"])


@pytest.mark.parametrize("with_captions", [False, True])
def test_a_sample_is_adapted_on_and_every_image_is_predicted(clip, many, tmp_path, monkeypatch, with_captions):
    monkeypatch.setattr("sffda.evaluation.classifying.PART_IMAGES", 32)
    shutil.copytree(many, tmp_path / "photos")
    for broken in range(5):
        (tmp_path / f"photos/cross/broken{broken}.png").touch()
    options = {"model": clip, "captions": many.with_suffix(".jsonl") if with_captions else None, "max_images": 80}
    result, again = (sffda.adapt(tmp_path / "photos", **options) for _ in range(2))
    assert result.predictions == again.predictions
    assert len(result.metrics["skipped"]) == 5
    assert 75 <= column(result.predictions, "head").count("transductive") <= 80

    before, after = sffda.predict(clip, many), sffda.predict(result.model, many)
    assert column(result.predictions, "file_name") == column(before, "file_name")
    assert column(result.predictions, "zero_shot") == column(before, "label")
    pairs = zip(result.predictions, after, strict=True)
    assert all(ours["label"] == alone["label"] for ours, alone in pairs if ours["head"] == "image-only")


def test_the_sheet_proves_the_gain(clip, many, tmp_path):
    result = sffda.adapt(many, model=clip, output=tmp_path)
    sheet, gain = tmp_path / "to-label.csv", accuracies(result)["transductive"] - accuracies(result)["zero-shot"]
    changed = [(row["file_name"], "") for row in result.predictions if row["label"] != row["zero_shot"]]
    assert sheet.read_text().startswith("file_name,label,drawn_from\n")
    assert sorted(read_csv(sheet, ["file_name", "label"])) == changed
    with pytest.raises(sffda.UserError, match="no labels yet"):
        sffda.evaluate(tmp_path, many, labels=sheet)

    fill_in(sheet)
    report = sffda.evaluate(tmp_path, many, labels=sheet)
    assert "heads" not in report
    assert [report["comparison"]["gain"], *report["comparison"]["interval"]] == pytest.approx([gain] * 3, abs=0.02)
    fill_in(sheet, count=8)
    low, high = sffda.evaluate(tmp_path, many, labels=sheet)["comparison"]["interval"]
    assert low < high and low - 0.02 <= gain <= high + 0.02

    filled = sheet.read_text()
    sffda.adapt(many, model=clip, output=tmp_path, overwrite=True)
    assert (tmp_path / "to-label-earlier-1.csv").read_text() == filled


def test_two_models_are_compared_on_other_images(backbones, many, tmp_path):
    sffda.adapt(many, model=backbones["clip"], output=tmp_path / "out")
    shapes.write_folder(tmp_path / "new", 160, seed=9)  # the same file names, but other pictures
    models, sheet = (tmp_path / "out", backbones["siglip"]), tmp_path / "sheet.csv"
    ours, theirs = (sffda.evaluate(model, tmp_path / "new")["heads"]["image-only"]["accuracy"] for model in models)
    by_folders = sffda.evaluate(models[0], tmp_path / "new", against=models[1], to_label=sheet)["comparison"]
    assert (by_folders["answers"], by_folders["gain"]) == ("image-only", pytest.approx(ours - theirs, abs=0.02))
    fill_in(sheet)
    assert sffda.evaluate(models[0], tmp_path / "new", against=models[1], labels=sheet)["comparison"] == by_folders


def test_a_mistyped_label_is_named(clip, photos, tmp_path):
    (tmp_path / "labels.csv").write_text("file_name,label\ncross/001.png,other\ncircle/000.png,cirlce")
    with pytest.raises(sffda.UserError, match=r"'cirlce'.*Did you mean 'circle'"):
        sffda.evaluate(clip, photos, labels=tmp_path / "labels.csv")


def test_a_reused_sheet_is_never_taken_for_a_random_sample(clip, many, photos, tmp_path):
    folder = shutil.copytree(many, tmp_path / "photos")
    sffda.adapt(folder, model=clip, output=tmp_path / "first")
    sheet = shutil.copy(tmp_path / "first/to-label.csv", tmp_path / "mine.csv")
    fill_in(sheet)
    expected = sffda.evaluate(tmp_path / "first", folder, labels=sheet)["comparison"]

    shutil.copy(photos / "cross/001.png", folder / "cross/new.png")
    report = sffda.evaluate(tmp_path / "first", folder, labels=sheet)
    assert "heads" not in report and report["comparison"] == expected

    second = sffda.adapt(folder, model=clip, output=tmp_path / "second", max_images=12)
    report = sffda.evaluate(tmp_path / "second", folder, labels=sheet)
    low, high = report["comparison"]["interval"]
    gain = accuracies(second)["transductive"] - accuracies(second)["zero-shot"]
    assert "heads" not in report and low - 0.02 <= gain <= high + 0.02


def test_our_csv_survives_excel_and_rows_without_an_image_are_named(clip, photos, tmp_path):
    folder = shutil.copytree(photos, tmp_path / "photos")
    (folder / "cross/001.png").rename(folder / "cross/café.png")
    sffda.adapt(folder, model=clip, output=tmp_path / "out")
    assert (tmp_path / "out/predictions.csv").read_bytes().startswith(b"\xef\xbb\xbffile_name")
    (tmp_path / "labels.csv").write_text("file_name,label\ncross/cafÃ©.png,cross\ncircle/000.png,circle", "utf-8")
    report = sffda.evaluate(clip, folder, labels=tmp_path / "labels.csv", against=clip)
    assert (report["labelled"], report["unmatched"]) == (1, ["cross/cafÃ©.png"])
