"""The Hub's client reads its address on import, so whatever talks to the loopback Hub runs in another process."""

import json
import shutil
from unittest.mock import patch

import datasets
import numpy as np
import pytest
import torch
from huggingface_hub import DatasetCard, ModelCard
from PIL import Image

import sffda
from sffda.data.sources import load_target
from sffda.features.cache import FeatureCache
from sffda.run import task
from tests import servers, shapes
from tests.helpers import column, command, load, load_whole, pixels, run, same_weights
from tests.shapes import SHAPES


@pytest.fixture
def hub(tmp_path):
    with servers.serving(servers.Hub, repos={}, private={}, blobs={}, failing=False) as server:
        online = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": None, "HF_HUB_DISABLE_XET": 1, "HF_TOKEN": servers.TOKEN}
        online |= {"HF_HOME": tmp_path / "home", "HF_UPDATE_DOWNLOAD_COUNTS": 0, "HF_HUB_DISABLE_TELEMETRY": 1}
        server.run = lambda *arguments, **options: run(*arguments, **online | {"cwd": tmp_path} | options)
        yield server


def commands(*lines):
    """A program that runs command lines, and prints the message of each that fails."""
    loop = "for line in {}:\n try: main(line.split())\n except SystemExit as stop: print(stop.code)"
    return "-c", "from sffda.cli import main\n" + loop.format(list(lines))


WITHOUT_US = """
import json, sys, torch
sys.modules["sffda"] = None
from transformers import AutoModelForImageClassification, pipeline
model = AutoModelForImageClassification.from_pretrained("me/shapes", trust_remote_code=True)
logits = model(torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))).logits
answers = pipeline("image-classification", model="me/shapes", trust_remote_code=True)(sys.argv[1:])
print(json.dumps([logits.tolist(), [each[0] for each in answers]]))
"""


def write_odd_images(folder):
    folder.mkdir()
    image, exif = next(shapes.samples(4, seed=5))[0], Image.Exif()
    exif[0x0112] = 3
    grey = image.convert("L")
    Image.merge("RGBA", [*image.point(lambda value: value // 2).split(), grey.point(lambda v: 255 - v)]).save(
        folder / "a.png"
    )
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(folder / "b.png")
    image.convert("CMYK").save(folder / "c.tif")
    image.convert("P").save(folder / "d.gif", transparency=0)
    image.resize((900, 700)).save(folder / "e.jpg", exif=exif)
    grey.resize((1, 1)).save(folder / "f.png")
    return sorted(folder.iterdir())


def test_a_pushed_model_gives_the_same_logits_where_sffda_is_not_installed(hub, backbone, photos, captions, tmp_path):
    line = f"adapt {photos} --captions {captions} --model {backbone} --output out --push-to-hub me/shapes"
    assert f"Pushed to {hub.url}/me/shapes" in hub.run(*commands(line)).stdout
    files = write_odd_images(tmp_path / "odd")
    logits, answers = json.loads(hub.run("-c", WITHOUT_US, *files).stdout)
    assert logits == load(tmp_path / "out")(pixels(), output_hidden_states=True).logits.tolist()  # by the stock pass
    assert column(answers, "label") == column(sffda.predict(tmp_path / "out", tmp_path / "odd"), "label")
    FeatureCache().clear()
    with patch("sffda.data.preprocessing._is_plain", return_value=False):  # Pillow's rounding, as the pipeline has it
        expected = sffda.predict(tmp_path / "out", tmp_path / "odd")
    assert column(answers, "score") == pytest.approx(column(expected, "score"), abs=1e-4)
    assert hub.private == {"me/shapes": True}


def test_nothing_private_is_uploaded_by_any_route(hub, clip, photos, captions, tmp_path):
    shutil.copytree(photos, tmp_path / "photos")
    (tmp_path / "photos/circle/broken-holiday.png").touch()
    (tmp_path / "names.txt").write_text("\n".join(SHAPES))
    program = f"""
import pathlib, sffda
result = sffda.adapt("photos", captions={str(captions)!r}, classes="names.txt", model={str(clip)!r}, output="out")
for name in ("notes.py", "secrets.json", "report.html", "other.safetensors"):
    pathlib.Path("out", name).write_text("holiday")
result.model.push_to_hub("me/fresh")
sffda.SffdaForImageClassification.from_pretrained("out").push_to_hub("loaded", private=False)
sffda.push("out", "me/folder", public=True)
"""
    hub.run("-c", program)
    assert hub.private == {"me/fresh": True, "me/loaded": False, "me/folder": False}
    needed = {"config.json", "model.safetensors", "preprocessor_config.json", "tokenizer.json", "modeling_sffda.py"}
    secrets = [str(tmp_path.parent), str(photos.parent), str(clip), servers.TOKEN, "holiday", "000.png", "a red circle"]
    for files in hub.repos.values():
        assert needed < files.keys() and files["README.md"] == (tmp_path / "out/README.md").read_bytes()
        assert [(name, secret) for name in files for secret in secrets if secret.encode() in files[name]] == []

    # The card's command repeats the run from the pushed run.yaml.
    (tmp_path / "run.yaml").write_bytes(files["run.yaml"])
    (line,) = [line for line in files["README.md"].decode().split("\n") if line.startswith("sffda adapt")]
    inputs = {"DATA": tmp_path / "photos", "CAPTIONS": captions, "CLASSES": tmp_path / "names.txt", "MODEL": clip}
    inputs |= {name: tmp_path / name for name in ("run.yaml", "new-folder")}
    command(*(inputs.get(word, word) for word in line.split()[1:]))
    assert same_weights(load(tmp_path / "out"), load(tmp_path / "new-folder"))
    with pytest.raises(sffda.UserError, match=r"leaves out its captions\. Give --captions again"):
        sffda.adapt(photos, config=tmp_path / "run.yaml")


def test_a_pushed_dataset_is_adapted_by_its_id(hub, clip, photos, captions, tmp_path):
    lines = (
        f"dataset {photos} --captions {captions} --push-to-hub me/photos",
        f"adapt me/photos --revision main --split target --model {clip} --output out",
        "predict out me/photos --filter label=Cross --output crosses.csv",
        "predict out me/photos --revision gone",
        "predict out me/nothing",
    )
    *_, wrong_revision, missing = hub.run(*commands(*lines)).stdout.splitlines()
    assert "'gone'" in wrong_revision and "There is no folder 'me/nothing'" in missing
    assert hub.private == {"me/photos": True}
    assert same_weights(load_whole(tmp_path / "out"), sffda.adapt(photos, captions=captions, model=clip).model)
    assert ModelCard.load(tmp_path / "out/README.md").data.datasets == ["me/photos"]
    assert (tmp_path / "crosses.csv").read_text().count("\ncross/") == 10
    assert not [name for name, content in hub.repos["datasets/me/photos"].items() if bytes(photos) in content]


def test_each_failed_push_is_one_line_and_loses_nothing(hub, clip, photos, tmp_path):
    hub.failing, adapt = True, f"adapt {photos} --model {clip}"
    lines = (
        f"{adapt} --output refused --push-to-hub you/x",
        f"{adapt} --output out --push-to-hub me/x",
        "push out a/b/c",
    )
    done = hub.run(*commands(*lines))
    refused, failed, invalid = (line for line in done.stdout.splitlines())
    assert "answered 403. Check that your token may write there" in refused and not (tmp_path / "refused").exists()
    assert f"The model is safe in {tmp_path / 'out'}" in failed and load(tmp_path / "out").class_names == SHAPES
    assert "Repo id must" in invalid and done.stderr.count("Estimate") == 1

    with servers.serving(servers.Hub) as closed:
        pass
    offline = hub.run("-m", "sffda", "push", "out", "me/x", check=False, HF_ENDPOINT=closed.url)
    assert offline.returncode == 1 and offline.stderr.count("\n") == 1 and "cannot be reached" in offline.stderr


def test_a_missing_token_is_reported_before_any_work(photos, monkeypatch):
    monkeypatch.setattr(task, "load_backbone", None)
    with pytest.raises(sffda.UserError, match=r"no Hub token\. Run `hf auth login`"):
        sffda.adapt(photos, push_to_hub="me/shapes")


def test_an_unsupported_model_is_one_line(captioner, photos):
    with pytest.raises(sffda.UserError, match=r"is a 'idefics3' model\. Choose a CLIP or SigLIP checkpoint\.$"):
        sffda.adapt(photos, model=captioner)


def test_the_card_has_valid_metadata(clip, photos, tmp_path):
    shutil.copytree(clip, tmp_path / "clip")
    (tmp_path / "clip/README.md").write_text("---\nlicense: mit\n---\n")
    result = sffda.adapt(photos, model=tmp_path / "clip", output=tmp_path / "out")
    card = ModelCard.load(tmp_path / "out/README.md")
    scores = {each.metric_name: each.metric_value for each in card.data.eval_results}
    assert scores == {name: head["accuracy"] for name, head in result.metrics["heads"].items()}
    assert (card.data.license, next(iter(scores))) == ("mit", "image-only")
    assert f"torch {torch.__version__.partition('+')[0]}" in card.text and ", ".join(SHAPES) in card.text


def test_a_saved_dataset_is_data(clip, photos, captions, tmp_path, monkeypatch):
    monkeypatch.setattr("sffda.api.dataset.SHARD_BYTES", 50_000)
    released = {
        f"/home/user/photos/{row['file_name']}": row["caption"] for row in load_target(photos, None, captions).dataset
    }
    (tmp_path / "blip3.json").write_text(json.dumps(released))
    command("dataset", photos, "--captions", tmp_path / "blip3.json", "--output", tmp_path / "set [1]")
    first, *others = sorted((tmp_path / "set [1]").glob("*.parquet"))
    assert others and "40 have a `caption`" in DatasetCard.load(tmp_path / "set [1]/README.md").text

    ours, saved = load_target(photos, captions=captions), load_target(tmp_path / "set [1]")
    assert (saved.digest(), saved.captions, saved.labels(SHAPES)) == (ours.digest(), ours.captions, ours.labels(SHAPES))
    assert load_target(first).file_names == ours.file_names[: len(load_target(first))]


@pytest.fixture
def table(photos):
    files = sorted(photos.glob("*/*"))[::10]
    columns = {"jpg": [file.read_bytes() for file in files], "mask": [b""] * 4, "text": ["a", "b", "NA", None]}
    columns |= {"kind": SHAPES, "domain": ["Art", "Real World", "Real World", "Clipart"], "id": [7, 8, 9, 10]}
    return datasets.Dataset.from_dict(columns)


def test_columns_are_named_and_rows_filtered(table, clip, tmp_path):
    table.to_parquet(tmp_path / "t.parquet")
    datasets.DatasetDict(a=table, b=table.select([0])).save_to_disk(tmp_path / "saved")
    named = {"image_column": "jpg", "label_column": "kind", "caption_column": "text", "file_name_column": "id"}
    for data, options in ((table, {}), (tmp_path / "t.parquet", {}), (tmp_path / "saved", {"split": "a"})):
        target = load_target(data, filter={"domain": "real_world"}, **named, **options)
        assert (target.file_names, target.captions, target.labels(SHAPES)) == (["8", "9"], ["b", "NA"], [1, 2])
    assert (
        len(sffda.predict(clip, table, classes=SHAPES, image_column="jpg", filter=["domain=Art", "domain=Clipart"]))
        == 2
    )
    with pytest.raises(sffda.UserError, match="has the splits 'a', 'b'"):
        load_target(tmp_path / "saved", **named)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "which of the columns"),
        ({"image_column": "jpeg"}, "Did you mean 'jpg'"),
        ({"filter": "Art"}, "is not COLUMN=VALUE"),
        ({"filter": "domain=Sketch"}, "Choose from 'Art', 'Clipart', 'Real World'"),
    ],
)
def test_a_table_that_is_not_understood_is_explained(table, options, message):
    with pytest.raises(sffda.UserError, match=message):
        load_target(table, **options)


def test_folders_are_filtered_by_label_alone(photos):
    assert load_target(photos, filter="label=CROSS").file_names == [f"cross/{n:03}.png" for n in range(1, 40, 4)]
    with pytest.raises(sffda.UserError, match="--split is for a dataset"):
        load_target(photos, split="train")


@pytest.mark.parametrize("form", ["stock", "onnx"])
def test_an_export_runs_as_its_card_says(backbone, photos, captions, tmp_path, monkeypatch, form):
    monkeypatch.chdir(tmp_path)
    sffda.adapt(photos, captions=captions, model=backbone, method="dssg-pac", learning_rate=1e-4, output="out")
    report = sffda.export("out", format=form, output="path/to/this/model")
    assert (report["images"], report["agreement"]) == (40, 100) and "the student head" in report["left_out"]
    files = list((tmp_path / "path/to/this/model").iterdir())
    assert not [file for file in files if file.suffix == ".py" or b"site-packages" in file.read_bytes()]

    shutil.copy(write_odd_images(tmp_path / "odd")[1], "photo.jpg")  # of 16 bits
    usage, scope = ModelCard.load("path/to/this/model/README.md").text.split("```")[1].removeprefix("python"), {}
    exec(usage, scope)
    (expected,) = sffda.predict("out", "photo.jpg")
    score, label = torch.as_tensor(scope["logits"])[0].softmax(dim=0).max(dim=0)
    assert (SHAPES[label], score.item()) == (expected["label"], pytest.approx(expected["score"], abs=1e-3))


def test_a_stock_export_owns_up_to_the_head_that_it_lacks(clip, photos, tmp_path, capsys):
    result = sffda.adapt(photos, model=clip, output=tmp_path / "out")
    command("export", tmp_path / "out", "--format=stock", "--output", tmp_path / "stock")
    same = np.mean(
        np.equal(column(sffda.predict(result.model, photos), "label"), column(result.predictions, "zero_shot"))
    )
    assert same < 1
    assert f"the fitted image-only head. It agrees with `sffda predict` on {100 * same:.1f}%" in capsys.readouterr().out
    with pytest.raises(sffda.UserError, match="would destroy"):
        sffda.export(tmp_path / "out", output=tmp_path / "out", overwrite=True)


def test_a_plain_export_keeps_the_adaptation(clip, photos, tmp_path):
    assert sffda.adapt(photos, model=clip, output=tmp_path / "out").metrics["changed"]
    assert sffda.export(tmp_path / "out", output=tmp_path / "export")["agreement"] == 100


def test_a_public_repository_has_to_be_asked_for(hub, clip, photos, tmp_path):
    sffda.adapt(photos, model=clip, output=tmp_path / "out")
    hub.private["me/open"] = False
    lines = "push out me/open", f"dataset {photos} --push-to-hub me/open", f"adapt {photos} --push-to-hub me/open"
    assert hub.run(*commands(*lines)).stdout.count("that repository is public") == 3
    assert not any(hub.repos.values())
    hub.run(*commands("push out me/open --public"))
    assert "model.safetensors" in hub.repos["models/me/open"]
