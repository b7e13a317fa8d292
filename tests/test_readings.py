"""Layouts, class files and labels: one sensible reading is taken, and two are refused."""

import json
import logging
import shutil
import tarfile
import zipfile

import datasets
import pytest

import sffda
from sffda import UserError
from sffda.config.settings import Settings
from sffda.data.captions import read_captions
from sffda.data.classes import read_classes
from sffda.data.priors import read_prior
from sffda.data.sources import load_target
from sffda.data.storage import content
from tests.helpers import run
from tests.shapes import SHAPES
from tests.test_data import touch, write

PETS = ["cat", "dog", "fox"]
CLASS_FILES = {
    "index.txt": "1:dog\n0:cat\n2:fox",
    "numbered.txt": "1. cat\n2. dog\n3. fox",
    "spaced.txt": "0 cat\n1 dog\n2 fox",
    "cub.txt": "001.cat\n002.dog\n017.fox",
    "synsets.txt": "n02000001 cat\nn02084071 dog\nn02118333 fox",
    "bullets.txt": "- cat\n- dog\n- fox",
    "json.txt": '["cat", "dog", "fox"]',
    "python.txt": "{0: 'cat',\n 1: 'dog',\n 2: 'fox'}",
    "data.yaml": "train: images\nnc: 3\nnames: [cat, dog, fox]",
    "by-id.yaml": "path: .\nnames:\n  0: cat\n  2: fox\n  1: dog",
    "label2id.json": '{"dog": "1", "cat": "0", "fox": 2}',
    "id-class.csv": "class,name\n1,dog\n0,cat\n2,fox",
    "species.csv": "Species\ncat\ndog\nfox",
}


@pytest.mark.parametrize("name", CLASS_FILES)
def test_ids_and_headings_never_become_prompts(tmp_path, name):
    classes = read_classes(write(tmp_path / name, CLASS_FILES[name]))
    assert classes.names == PETS and classes.prompts("{}") == [[pet] for pet in PETS]


@pytest.mark.parametrize("names", [["20 km limit", "30 km limit"], ["1.5 litre", "2.5 gallon"], ["2-door", "4-wheel"]])
def test_a_number_that_is_part_of_a_name_stays(names):
    assert read_classes(names).names == names


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.txt", "cat, dog, fox\nowl, hen", "line 1 has 3 cells"),
        ("c.txt", "cat, dog, fox\nowl", "line 1 has 3 cells"),
        ("c.txt", "Species\ncat\ndog", "is 'Species' a heading"),
        ("c.csv", "Animal\ncat\ndog", "is 'Animal' a heading"),
        ("c.txt", "n01440764\nn01443537", "ids, not words"),
        ("c.yaml", "train: a\nnc: 3", "without `names`"),
        ("c.json", "[" * 2000 + "]" * 2000, r"c\.json is not a set of classes"),
        ("c.json", "[" * 400_000 + "]" * 400_000, r"c\.json, line 1: .*nested too deeply"),
        ("c.json", '{"cat": ' + "1" * 5000 + "}", r"c\.json, line 1: .*too many digits"),
    ],
    ids=range(9),
)
def test_a_class_file_with_two_readings_or_none_is_refused(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        read_classes(write(tmp_path / name, text))


@pytest.mark.parametrize(
    ("files", "labels"),
    [
        ("001.cat/1.jpg 002.dog/1.jpg", [0, 1]),
        ("test/cat/1.jpg to_predict/1.jpg train/cat/1.jpg train/dog/1.jpg", [0, None, 0, 1]),
        ("train/cat/images/1.jpg train/dog/images/1.jpg val/images/1.jpg", [0, 1, None]),
        ("test/test/1.jpg train/train/cat/1.jpg train/train/dog/1.jpg", [None, 0, 1]),
    ],
)
def test_layouts_with_one_reading(tmp_path, files, labels):
    touch(tmp_path, *files.split())
    target = load_target(tmp_path)
    assert (target.classes(None).names, target.labels(PETS[:2])) == (PETS[:2], labels)


@pytest.mark.parametrize(
    ("files", "message", "labels"),
    [
        ("c/cat/1.jpg d/dog/1.jpg", "either 'c' or 'cat'", [0, 1]),
        ("to_predict/1.jpg train/cat/1.jpg train/dog/1.jpg", "either 'train' or 'cat'", [None, 0, 1]),
        ("test/monday/1.jpg train/cat/1.jpg train/dog/1.jpg", "'test' holds 'monday'", [None, 0, 1]),
        ("n01440764/1.jpg n01443537/1.jpg", "look like ids", [None, None]),
        ("0/1.jpg 1/1.jpg", "look like ids", [0, 1]),
        ("1/1.jpg 2/1.jpg", "look like ids", [0, 1]),
        ("2025/1.jpg 2026/1.jpg", "look like ids", [None, None]),
    ],
)
def test_layouts_with_two_readings_need_the_classes(tmp_path, files, message, labels):
    touch(tmp_path, *files.split())
    with pytest.raises(UserError, match=f"{message}.*--classes"):
        load_target(tmp_path).classes(None)
    assert load_target(tmp_path).labels(PETS[:2]) == labels


@pytest.mark.parametrize(
    "text",
    [
        "file_name,label,site\na.jpg,cat,north\nb.png,dog,south",
        ",file_name,label\n0,a.jpg,cat\n1,b.png,dog",
        "id,breed\na,cat\nb,dog",
        "/a.jpg cat\n/b.png dog",
        "a.jpg 1\nb.png 2",
        "image;class\na.jpg;0.0\nb.png;1.0",
    ],
)
def test_lists_with_one_reading(tmp_path, text):
    touch(tmp_path, "a.jpg", "b.png")
    target = load_target(write(tmp_path / "list.csv", text))
    assert (target.file_names, target.labels(PETS[:2])) == (["a.jpg", "b.png"], [0, 1])


def test_lists_with_two_readings(tmp_path):
    touch(tmp_path, "a.jpg", "b.png")
    with pytest.raises(UserError, match="line 1 has over two cells"):
        load_target(write(tmp_path / "list.csv", "a.jpg,cat,north\nb.png,dog,south"))
    listing = write(tmp_path / "list.txt", "a.jpg 1\nb.png 2")
    with pytest.raises(UserError, match=r"from 1 to 2, and there are 3 classes.*--first-label"):
        load_target(listing).labels(PETS)
    assert [load_target(listing, first_label=first).labels(PETS) for first in (0, 1)] == [[1, 2], [0, 1]]
    assert load_target(write(listing, "a.jpg 0\nb.png 2")).select([1]).labels(PETS) == [2]


def test_a_run_starts_by_saying_what_it_understood(clip, photos, tmp_path, caplog):
    shutil.copytree(photos, tmp_path / "photos")
    (tmp_path / "photos/cross/001.png").rename(tmp_path / "photos/cross/001")
    touch(tmp_path, "photos/cross/film.mov", "photos/LICENSE")
    with caplog.at_level(logging.INFO, "sffda"):
        assert len(sffda.adapt(tmp_path / "photos", model=clip, template="a photo of a {}").predictions) == 40
    assert caplog.messages[:4] == [
        "40 images, of which 0 have a caption.",
        "Left out 2 files of types that are not read: no suffix (1), .mov (1).",
        "4 classes: 'circle', 'cross', 'square', 'triangle'.",
        "The prompt of 'circle' is 'a photo of a circle'.",
    ]


def same_images(target, folder):
    ours, theirs = ([content(row["image"]) for row in each.dataset] for each in (target, load_target(folder)))
    return sorted(zip(ours, target.labels(SHAPES), strict=True)) == sorted(
        zip(theirs, load_target(folder).labels(SHAPES), strict=True)
    )


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_reads_as_its_folder(photos, tmp_path, kind):
    target = load_target(shutil.make_archive(tmp_path / "photos", kind, photos))
    assert (target.digest(), target.class_names) == (load_target(photos).digest(), SHAPES)
    assert same_images(load_target(tmp_path), photos)


def test_a_damaged_archive_is_one_line(tmp_path):
    with pytest.raises(UserError, match=r"Cannot read the archive .*photos\.zip"):
        load_target(write(tmp_path / "photos.zip", "PK"))


def test_webdataset_shards_and_a_zipped_imagefolder(photos, tmp_path):
    (tmp_path / "shards").mkdir()
    for number, shape in enumerate(SHAPES):
        with tarfile.open(tmp_path / f"shards/{9 - number:05}.tar", "w") as shard:
            for file in sorted((photos / shape).iterdir()):
                shard.add(file, file.name)
                shard.add(write(tmp_path / "label", str(number)), f"{file.stem}.cls")
    assert same_images(load_target(tmp_path / "shards"), photos)
    assert same_images(load_target(datasets.load_dataset(str(tmp_path / "shards"), split="train")), photos)

    (tmp_path / "clone").mkdir()
    with zipfile.ZipFile(tmp_path / "clone/data.zip", "w") as archive:
        for file in photos.glob("*/*"):
            archive.write(file, file.relative_to(photos))
    zipped = datasets.load_dataset("imagefolder", data_files=str(tmp_path / "clone/data.zip"), drop_labels=True)
    assert load_target(zipped["train"]).digest() == load_target(photos).digest()


def test_a_clone_is_its_parquet_files_by_split(photos, tmp_path):
    sffda.dataset(photos, output=tmp_path / "set")
    table = datasets.Dataset.from_parquet(str(tmp_path / "set/target-00000.parquet"))
    for split, rows in (("train", range(30)), ("test", range(30, 40))):
        table.select(rows).to_parquet(tmp_path / f"clone/{split}/part-0.parquet")
    for folder in ("set", "clone"):
        shutil.copy(photos / "cross/001.png", tmp_path / folder / "banner.png")
    assert [len(load_target(tmp_path / "clone", split=split)) for split in ("train", "test")] == [30, 10]
    assert len(load_target(tmp_path / "set")) == 40
    with pytest.raises(UserError, match="Choose one with --split"):
        load_target(tmp_path / "clone")
    with pytest.raises(UserError, match="dataset script"):
        load_target(write(tmp_path / "pets.py", "import datasets"))


def test_a_folders_metadata_gives_labels_and_captions(tmp_path):
    touch(tmp_path, "train/a.jpg", "train/b.jpg", "test/c.jpg")
    rows = [
        {"file_name": "a.jpg", "label": "dog", "caption": "NA", "site": "north"},
        {"file_name": "b.jpg", "label": "cat"},
    ]
    write(tmp_path / "train/metadata.jsonl", "\n".join(map(json.dumps, rows)))
    target = load_target(tmp_path, split="train")
    assert (target.class_names, target.labels(PETS), target.captions) == (PETS[:2], [1, 0], ["NA", None])
    assert len(load_target(tmp_path)) == 3 and load_target(tmp_path, filter="site=north").file_names == ["train/a.jpg"]


def test_numbers_are_right_or_refused(tmp_path):
    def prior(first, second):
        return read_prior(write(tmp_path / "prior.csv", f"label;share\ncat;{first}\ndog;{second}"), PETS[:2])

    assert prior("0,25", "0,75") == prior("25%", "75%") == prior("0.250", "0.750") == [0.25, 0.75]
    with pytest.raises(UserError, match="may be in thousands"):
        prior("1.200", "800")
    with pytest.raises(UserError, match="mixes percentages"):
        prior("25%", "75")
    with pytest.raises(UserError, match=r"5\.000 may be in thousands"):
        Settings.gather({"data": tmp_path}, write(tmp_path / "c.yaml", "max_images: 5.000"))


def test_broken_text_is_one_line_with_its_file(tmp_path):
    with pytest.raises(UserError, match=r"c\.jsonl, line 2: .*half of a character"):
        read_captions(write(tmp_path / "c.jsonl", '\n{"file_name": "1.jpg", "caption": "a \\ud83d"}'))
    with pytest.raises(UserError, match=r"c\.yaml: `extends` takes"):
        Settings.gather({}, write(tmp_path / "c.yaml", "extends: [[a]]"))


def test_any_file_name_is_printed_on_any_terminal(clip, photos, tmp_path):
    shutil.copy(photos / "cross/001.png", tmp_path / "猫.png")
    done = run("-m", "sffda", "predict", clip, tmp_path, "--classes=circle,cross", PYTHONIOENCODING="cp1252")
    assert "\n猫.png," in done.stdout


def test_capitals_do_not_matter_to_a_tokenizer_that_keeps_them(backbones, tmp_path):
    cased = shutil.copytree(backbones["siglip"], tmp_path / "cased")
    tokenizer = json.loads((cased / "tokenizer.json").read_text())
    write(cased / "tokenizer.json", json.dumps(tokenizer | {"normalizer": None}))
    model = sffda.SffdaForImageClassification.from_backbone(cased, SHAPES)
    assert model.tokenize(["A Red Circle"]).tolist() == model.tokenize(["a red circle"]).tolist()
