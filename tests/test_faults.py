"""Files as people save them, the limits, and safety."""

import json
import os
import pickle
import random
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import datasets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import sffda
from sffda import UserError
from sffda.config.files import read_config
from sffda.data.classes import class_finder, read_classes
from sffda.data.images import decode
from sffda.data.joining import join_by_path
from sffda.data.prompts import spoken
from sffda.data.sources import load_target
from sffda.data.storage import UnreadableImage
from sffda.files import format_csv
from tests import shapes, tiny
from tests.helpers import FILES, column, command, load
from tests.shapes import SHAPES
from tests.test_data import seeded, stored, touch, write

NAMES = ["café", "big dog", "猫"]
CLASS_FILES = {
    "windows.txt": "\ufeff café \r\n\r\nbig dog\t\r\n猫\r\n\r\n",
    "mac.txt": unicodedata.normalize("NFD", "café\rbig dog\r猫"),
    "titled.txt": "My classes\n\ncafé\nbig dog\n猫",
    "commented.txt": "# one a line, please\nAnimals:\ncafé\nbig dog\n猫",
    "headed.txt": "Class Name\ncafé\nbig dog\n猫",
    "commas.txt": "café, big dog, 猫\n",
    "semicolons.txt": "café; big dog; 猫",
    "tabs.txt": "café\tbig dog\t猫",
    "trailing.txt": "café,\nbig dog,\n猫",
    "numbered.txt": "1\tbig dog\n0\tcafé\n2\t猫",
    "column.csv": '\ufeffLABEL\r\ncafé\r\n"big dog"\r\n猫\r\n',
    "excel.csv": "Survey 2026;;\r\n;;\r\nId;Class;Note\r\n7;café;\r\n8; big dog ;loud\r\n9;猫;\r\n",
    "padded.csv": "café;;\nbig dog;;\n猫;;\n;;",
}


@pytest.mark.parametrize("name", CLASS_FILES)
def test_class_lists_as_people_save_them(tmp_path, name):
    assert read_classes(write(tmp_path / name, CLASS_FILES[name])).names == NAMES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", b"cat\ncrane, bird\n", r"c\.csv, line 2 has 2 cells\. Keep one name"),
        ("c.txt", b"label\ncat\ndog", r"line 1: is 'label' a heading"),
        ("c.txt", "cat\ncafé".encode("cp1252"), r"c\.txt, line 2: this is not UTF-8 text\. Save"),
        ("c.txt", "cat\ndog".encode("utf-16"), "line 1: this is not UTF-8"),
        ("c.txt", "cat\ndog".encode("utf-16-le"), "line 1: this is not UTF-8"),
    ],
)
def test_an_ambiguous_class_list_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_classes(tmp_path / name)


@seeded
@given(
    st.lists(st.text("ab {},猫жé", min_size=1).map(lambda text: f"x{text}x"), min_size=2, unique_by=spoken).map(
        lambda names: ["first", *names]  # With a comma on every line, they could be names in rows.
    ),
    st.sampled_from(["\n", "\r\n", " \n\n"]),
    st.sampled_from(["NFC", "NFD"]),
)
def test_any_names_come_back_from_any_kind_of_file(tmp_path_factory, names, line_end, form):
    texts = {"c.txt": line_end.join(names), "c.json": json.dumps(names, ensure_ascii=False)}
    texts["c.csv"] = format_csv([{"class": name} for name in names])
    for file, text in texts.items():
        classes = read_classes(write(tmp_path_factory.mktemp("classes") / file, unicodedata.normalize(form, text)))
        assert classes.names == names and classes.prompts("{} {x}") == [[f"{spoken(name)} {{x}}"] for name in names]
    assert [class_finder(names)(unicodedata.normalize(form, name.upper())) for name in names] == list(range(len(names)))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffMy images;;\r\n;;\r\nPath;Label;\r\ncafé/é.jpg;café;\r\n dog/1.jpg ; dog ;\r\n",
        unicodedata.normalize("NFD", 'file,class\n"café\\é.jpg","café"\ndog/1.jpg,dog\ndog/1.jpg,dog'),
    ],
)
@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_list_files_as_people_save_them(tmp_path, text, form):
    touch(tmp_path, unicodedata.normalize(form, "café/é.jpg"), "dog/1.jpg")
    target = load_target(write(tmp_path / "list.csv", text))
    assert all((tmp_path / name).exists() for name in target.file_names) and target.labels(["dog", "Café"]) == [1, 0]
    with pytest.raises(UserError, match=r"'dog/1\.jpg' is listed with two labels"):
        load_target(write(tmp_path / "list.csv", "dog/1.jpg dog\ndog/1.jpg cat"))


def test_yaml_as_people_save_it(tmp_path):
    text = unicodedata.normalize("NFD", "\ufeff# mine\r\n\r\nLearning Rate:\t3e-6 \t\r\nCLASSES: [café, no]\r\n")
    assert read_config(write(tmp_path / "c.yaml", text)) == {"learning_rate": "3e-6", "classes": ["café", "no"]}
    for text, message in {
        "seed: 1\nseed: 2": "line 2: .*given twice",
        "a:\n\tb: 1": "line 2",
        "extends: c.yaml": "loop",
    }.items():
        with pytest.raises(UserError, match=message):
            read_config(write(tmp_path / "c.yaml", text))


def test_files_whose_names_differ_invisibly_get_no_wrong_caption():
    with pytest.raises(UserError, match="Rename one"):
        join_by_path([("é.jpg", "a cup")], ["é.jpg", unicodedata.normalize("NFD", "é.jpg")], Path("c"))


def test_a_camera_dump(clip, tmp_path, caplog):
    image, dump = next(shapes.samples(1, seed=0))[0].resize((64, 64)), tmp_path / "dump"
    names = [
        "100/IMG_1.HEIC",
        "100/IMG_1.webp",
        "101/IMG_1.webp",
        "101/scan.TIFF",
        "=a,b;'c' \"d\".png",
        "日本/é\n#.JPG",
    ]
    touch(dump, *names, "100/IMG_1.CR2", "100/Thumbs.db", ".Trashes/1.jpg", "101/._IMG_1.webp")
    shutil.copy(FILES / "circle.heic", dump / names[0])
    for name in names[1:]:
        image.save(dump / name, quality=100)
    (dump / "101/loop").symlink_to(dump)
    (dump / "gone.jpg").symlink_to(dump / "nothing")
    os.mkfifo(dump / "pipe.jpg")
    result = sffda.adapt(dump, model=clip, classes=SHAPES, method="zero-shot", output=tmp_path / "out")
    assert [(row["file_name"], row["label"]) for row in result.predictions] == [(name, "circle") for name in names]
    assert list(result.metrics["skipped"]) == ["gone.jpg", "pipe.jpg"] and caplog.text.count("not read: .cr2") == 1

    (tmp_path / "labels.csv").write_text(format_csv([{"file_name": name, "label": "circle"} for name in names]))
    assert sffda.evaluate(tmp_path / "out", dump, labels=tmp_path / "labels.csv", against=clip)["labelled"] == 6


def test_a_phones_heic_is_turned_upright():
    assert decode({"bytes": (FILES / "sideways.heic").read_bytes()}, 32).size == (64, 128)


def test_a_class_label_in_another_order_gives_the_same_accuracy(clip, photos):
    files = sorted(photos.glob("*/*"))
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=SHAPES))
    table = datasets.Dataset.from_dict(
        {"image": list(map(str, files)), "label": [file.parent.name for file in files]}, features
    )
    plain, turned = (
        sffda.evaluate(clip, table, classes=names)["heads"]["image-only"] for names in (SHAPES, SHAPES[::-1])
    )
    assert plain["class_accuracy"] == turned["class_accuracy"] and plain["accuracy"] > 40


def test_long_empty_and_na_captions_train(clip, photos, captions, tmp_path):
    rows = [json.loads(line) for line in captions.read_text().split("\n")]
    for row, text in zip(rows, ["red " * 300, "", "NA"], strict=False):
        row["caption"] = text
    (tmp_path / "c.csv").write_text(format_csv(rows))
    result = sffda.adapt(photos, captions=tmp_path / "c.csv", model=clip, method="dssg-pac")
    assert result.metrics["captioned"] == 39 and column(result.predictions, "head").count("image-only") == 1


def test_sixty_five_names_for_images_of_three_classes(backbone, tmp_path):
    shapes.write_folder(tmp_path / "photos", 120)
    shutil.rmtree(tmp_path / "photos/triangle")
    words, rng = [*shapes.COLOURS, "alarm", "clock", "photo", "triangle"], random.Random(0)
    others = {f"class {n}": " ".join(["triangle", *rng.sample(words, 3)]) for n in range(400)}
    model = sffda.SffdaForImageClassification.from_backbone(backbone, list(others.values()))
    distinct = (model.prototypes @ model.prototypes.T).tril(-1).amax(dim=1) < 0.9995
    classes = {name: name for name in SHAPES[:3]} | dict(
        [pair for pair, kept in zip(others.items(), distinct, strict=True) if kept][:62]
    )
    heads = sffda.adapt(tmp_path / "photos", model=backbone, classes=classes).metrics["heads"]
    assert len(classes) == 65 and min(head["accuracy"] for head in heads.values()) >= heads["zero-shot"]["accuracy"] - 2


def test_a_thousand_class_names_are_encoded_once(photos, tmp_path, monkeypatch):
    encoded, encode = [], sffda.SffdaForImageClassification.encode_texts
    monkeypatch.setattr(
        sffda.SffdaForImageClassification,
        "encode_texts",
        lambda self, ids: encoded.append(len(ids)) or encode(self, ids),
    )
    assert len(sffda.predict(tiny.write_speller(tmp_path), photos, classes=list(map(str, range(1000))))) == 40
    assert sum(encoded) == 1000


def png_header(width, height):
    chunk = b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + chunk + struct.pack(">I", zlib.crc32(chunk)) + b"\0\0\0\0IDAT"


def jpeg_that_claims(width, height):
    content = stored(Image.new("L", (8, 8)), "JPEG")["bytes"]
    return content.replace(struct.pack(">B2H", 8, 8, 8), struct.pack(">B2H", 8, height, width), 1)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (png_header(60_000, 60_000), "too many pixels"),
        (jpeg_that_claims(16_000, 16_000), "too many pixels"),
        (png_header(1, 100_000), "over 1000 times the other"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n%%EndComments\n", "not an image"),
    ],
    ids=["png", "jpeg", "thin", "postscript"],
)
def test_an_image_past_a_limit_is_refused_from_its_header(content, reason, monkeypatch):
    monkeypatch.setattr("sffda.data.images.as_viewed", None)
    with pytest.raises(UnreadableImage, match=reason):
        decode({"bytes": content, "path": None}, 224)


class Planted:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_pickle_is_run(clip, photos, captions, cache, tmp_path, monkeypatch):
    planted = Planted(tmp_path / "ran")
    shutil.copytree(clip, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save({"weight": planted}, tmp_path / "model/pytorch_model.bin")
    with pytest.raises(UserError, match="Cannot load the model"):
        sffda.predict(tmp_path / "model", photos)

    expected = sffda.predict(clip, photos)
    for file in cache.glob("*/*/*"):
        file.write_bytes(pickle.dumps(planted))
    assert sffda.predict(clip, photos) == expected

    options = {"model": clip, "captions": captions, "method": "dssg-pac", "epochs": 3, "output": tmp_path / "out"}
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(sffda.Trainer, "finish", None)
        sffda.adapt(photos, **options)
    (state,) = tmp_path.glob("out/.sffda/*/*.pt")
    torch.save(planted, state)
    assert len(sffda.adapt(photos, **options).metrics["losses"]) == 3
    assert not planted.path.exists()


def test_no_command_runs_a_checkpoints_code(clip, captioner, source, photos, tmp_path):
    sffda.adapt(photos, model=clip, output=tmp_path / "out")
    classes = (
        "AutoConfig",
        "AutoModel",
        "AutoModelForImageClassification",
        "AutoModelForImageTextToText",
        "AutoProcessor",
    )
    for name, folder in {"clip": clip, "captioner": captioner, "source": source, "out": None}.items():
        copy = shutil.copytree(folder, tmp_path / name) if folder else tmp_path / name
        config = json.loads((copy / "config.json").read_text())
        (copy / "config.json").write_text(json.dumps(config | {"auto_map": dict.fromkeys(classes, "planted.Class")}))
        for file in (*copy.glob("*.py"), copy / "planted.py"):
            file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for name in ("clip", "source", "out"):
        command("predict", tmp_path / name, photos / "circle/000.png", *(["--classes=circle,cross"] * (name == "clip")))
    command(
        "caption", photos / "circle/000.png", "--captioner", tmp_path / "captioner", "--output", tmp_path / "c.jsonl"
    )
    command("export", tmp_path / "out", "--output", tmp_path / "export")
    assert not (tmp_path / "ran").exists()


KEPT = Path(__file__).with_name("format-1")
WAVES = torch.linspace(-1, 1, 2 * 3 * 32 * 32).view(2, 3, 32, 32).mul(40).sin()


def test_a_dpc_checkpoint_of_format_1_loads_to_its_recorded_logits():
    folder = KEPT.with_name("format-1-dpc")
    model, recorded = load(folder), json.loads((folder / "logits.json").read_text())
    assert model.class_names == [*SHAPES[::-1], "unknown"]  # in its source model's order
    torch.testing.assert_close(model(WAVES).logits, torch.tensor(recorded), atol=1e-3, rtol=1e-4)


def test_a_checkpoint_of_format_1_loads_to_its_recorded_logits(clip, photos, captions, tmp_path):
    model, recorded = load(KEPT), json.loads((KEPT / "logits.json").read_text())
    for head, ids in {"image-only": None, "student": model.tokenize(["a red circle", "a cross"])}.items():
        torch.testing.assert_close(model(WAVES, ids).logits, torch.tensor(recorded[head]), atol=1e-3, rtol=1e-4)

    # Its other files still serve every command that reads them.
    replayed = sffda.adapt(photos, config=KEPT / "run.yaml", model=clip, captions=captions, output=None)
    assert replayed.run["decided"]["method"] == "graph-mixture"
    assert sffda.evaluate(KEPT, photos, against=clip)["comparison"]["labelled"] > 0


def test_a_resnet_checkpoint_of_format_1_loads_whole_and_is_saved_whole(tmp_path):
    folder = KEPT.with_name("format-1-resnet")
    recorded = json.loads((folder / "logits.json").read_text())
    load(folder).save_pretrained(tmp_path)
    for model in map(load, (folder, tmp_path)):
        ours = {"image-only": model(WAVES).logits, "texts": model.encode_texts(model.tokenize(["a red circle"]))}
        torch.testing.assert_close({name: each.tolist() for name, each in ours.items()}, recorded, atol=1e-3, rtol=1e-4)
