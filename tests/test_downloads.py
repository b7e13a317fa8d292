"""`reproduce` on small trees that are laid out as the benchmarks and their released captions are downloaded."""

import json
from pathlib import Path

import datasets
import pytest

import sffda
from sffda.config.files import packaged, read_config
from sffda.config.settings import Settings
from sffda.data.joining import join_captions
from sffda.data.sources import load_target
from sffda.evaluation.metrics import score
from sffda.files import read_csv, read_json
from sffda.reproduction.grid import class_names
from sffda.run.saved import read_predictions, run_target
from tests import shapes, tiny
from tests.helpers import load
from tests.test_hub import hub  # noqa: F401
from tests.test_reproduction import BRIEF, speller  # noqa: F401

ONE_RUN = {"backbone": "vitb16", "method": "dssg", "seed": 1}
DOMAINNET = ["bus", "fork", "panda", "train"]


def write_images(folder, names):
    for name, (image, _, _) in zip(names, shapes.samples(len(names), seed=len(folder.name)), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)


def caption_of(name):
    return " ".join(Path(name).with_suffix("").parts[-2:]).replace("_", " ")


def write_captions(folder, key, names, captioner="blip3"):
    """As the released files are: by the paths on their authors' machine, whose domain folder is `key`."""
    folder.mkdir(exist_ok=True)
    captions = {f"/home/user/datasets/benchmark/{key}/{name}": caption_of(name) for name in names}
    (folder / f"{captioner}_captions_{key}.json").write_text(json.dumps(captions))


def write_list(path, domain, names, classes):
    path.write_text("".join(f"{domain}/{name} {classes.index(name.partition('/')[0])}\n" for name in names))


def only_run(output):
    (folder,) = (path for path in (output / "runs").iterdir() if path.is_dir())
    return folder


def figures(path, *columns):
    (row,) = read_csv(path, columns)
    return list(map(float, row))


@pytest.fixture
def places(speller, tmp_path):  # noqa: F811
    folders = {"root": tmp_path / "data", "captions": tmp_path / "blip3", "output": tmp_path / "out"}
    return folders | BRIEF | {"model": speller}


@pytest.fixture
def office(places):
    """Its domains number their files alike, and keep their classes in `images/`."""
    names = [f"{name}/frame_000{number}.jpg" for name in ("bike", "mug", "pen") for number in (1, 2)]
    for domain in ("amazon", "dslr"):
        write_images(places["root"] / domain / "images", names)
        write_captions(places["captions"], domain, names)
    return places | ONE_RUN | {"domain": "dslr"}


@pytest.fixture
def domainnet(places):
    """Of each class, images 0 to 2 are listed. 0 has a `_train` caption, 2 and 3 a `_test` one, and 1 has none."""

    def numbered(*numbers):
        return [f"{name}/real_000_00000{number}.jpg" for name in DOMAINNET for number in numbers]

    write_images(places["root"] / "real", [*numbered(0, 1, 2, 3), "yoga/real_342_000001.jpg"])
    write_list(places["root"] / "real_list.txt", "real", numbered(0, 1, 2), class_names("mini-domainnet"))
    write_captions(places["captions"], "real_train", numbered(0))
    write_captions(places["captions"], "real_test", numbered(2, 3))
    write_captions(places["captions"], "Real_World", ["Fork/00001.jpg"])
    return places | ONE_RUN | {"domain": "real"}


def test_office_31_joins_its_captions_across_the_images_folder(office, unjudged):
    sffda.reproduce("office-31", **office)
    target = run_target(only_run(office["output"]))
    assert target.file_names[0] == "images/bike/frame_0001.jpg"
    assert target.captions == list(map(caption_of, target.file_names))


def test_adapt_gives_a_domain_s_captions_to_that_domain_alone(office, caplog):
    released = office["captions"] / "blip3_captions_dslr.json"
    target = load_target(office["root"], captions=released)
    assert target.captions == [caption_of(name) if name.startswith("dslr/") else None for name in target.file_names]
    assert not caplog.text
    load_target(office["root"] / "amazon", captions=released)
    assert "joined by class folder and file name alone" in caplog.text


def test_an_ambiguous_class_and_file_name_is_named_as_the_cause(office):
    with pytest.raises(sffda.UserError, match=r"could be 'a/mug/1\.jpg', 'b/mug/1\.jpg', which have the same class"):
        join_captions([("/x/dslr/mug/1.jpg", "a mug")], ["a/mug/1.jpg", "b/mug/1.jpg"], Path("c"))
    twice = {f"/{copy}/dslr/mug/frame_0001.jpg": copy for copy in ("old", "new")}
    (office["captions"] / "blip3_captions_dslr.json").write_text(json.dumps(twice))
    with pytest.raises(sffda.UserError, match=r"both have the class folder and file name of 'images/mug/frame_0001"):
        sffda.reproduce("office-31", **office)


def test_captions_of_other_images_are_shown_beside_the_images(office):
    write_captions(office["captions"], "dslr", ["cup/1.jpg"])
    with pytest.raises(sffda.UserError, match=r"dslr\.json has '.*/cup/1\.jpg', and the images .* 'images/bike/"):
        sffda.reproduce("office-31", **office)


def test_of_two_captioners_the_fuller_is_taken_and_a_tie_is_refused(office):
    write_captions(office["captions"], "dslr", ["mug/frame_0001.jpg"], "blip2")
    header, _, checked, *_ = sffda.reproduce("office-31", dry_run=True, **office).replace(" ", "").splitlines()
    assert dict(zip(header.split("|"), checked.split("|"), strict=True))["captions"] == "6"
    write_captions(office["captions"], "dslr", ["pen/frame_0001.jpg"])
    with pytest.raises(sffda.UserError, match="both describe dslr"):
        sffda.reproduce("office-31", dry_run=True, **office)


def test_domainnet_merges_both_splits_captions_and_says_what_the_teacher_answered(domainnet, unjudged):
    printed = sffda.reproduce("mini-domainnet", **domainnet)
    run = only_run(domainnet["output"])
    target = run_target(run)
    assert len(target) == 12
    assert target.captions == [None if name.endswith("1.jpg") else caption_of(name) for name in target.file_names]
    assert [row["head"] for row in read_predictions(run)].count("image-only") == 4
    assert figures(domainnet["output"] / "mini-domainnet-main.csv", "answered by teacher") == [4]
    assert "image count, captions" in printed and "The student cannot answer for an image without a caption" in printed


def test_table_xii_scores_the_test_split_alone(domainnet, unjudged):
    printed = sffda.reproduce("mini-domainnet", table="table-12", **domainnet)
    run = only_run(domainnet["output"])
    target = run_target(run)
    labels = target.labels(DOMAINNET)
    scored = {
        name: DOMAINNET[label] for name, label in zip(target.file_names, labels, strict=True) if label is not None
    }
    assert scored == {f"real/{name}/real_000_00000{number}.jpg": name for name in DOMAINNET for number in (2, 3)}
    metrics = read_json(run / "metrics.json")
    assert (metrics["images"], metrics["captioned"], metrics["labelled"]) == (16, 12, 8)
    table = domainnet["output"] / "mini-domainnet-table-12.csv"
    best = metrics["best_epoch_oracle"]["student"]["accuracy"]
    assert figures(table, "best epoch (oracle)", "answered by teacher") == [best, 0]
    assert "| 630 " in printed and "test split" in printed


def test_table_xii_needs_the_whole_test_split(domainnet):
    (domainnet["root"] / "real/bus/real_000_000003.jpg").unlink()
    with pytest.raises(sffda.UserError, match=r"lacks 'real/bus/real_000_000003\.jpg' of the test split"):
        sffda.reproduce("mini-domainnet", table="table-12", **domainnet)
    (domainnet["captions"] / "blip3_captions_real_test.json").unlink()
    with pytest.raises(sffda.UserError, match=r"Add blip3_captions_real_test\.json"):
        sffda.reproduce("mini-domainnet", table="table-12", **domainnet)


@pytest.mark.parametrize("benchmark", ["domainnet-126", "mini-domainnet"])
@pytest.mark.parametrize("data", ["real", "real_train.txt"])
def test_all_345_classes_of_domainnet_are_refused(benchmark, data, places):
    names = ["bus/1.jpg", "panda/1.jpg", "yoga/1.jpg"]
    for domain, listed in (("real", names), ("sketch", names[:2])):
        write_images(places["root"] / domain, listed)
    if data.endswith(".txt"):
        write_list(places["root"] / data, "real", names, ["bus", "panda", "yoga"])
    domain = "sketch-to-real" if benchmark == "domainnet-126" else "real"
    write_captions(places["captions"], "real_train", names)
    with pytest.raises(sffda.UserError, match=rf"{data} has classes that are not among the 126 .*'yoga'.*AdaContrast"):
        sffda.reproduce(benchmark, domain=domain, **places)


@pytest.fixture
def visda(places):
    """Two other benchmarks have a domain called real, and their caption files sort first."""
    names = [f"{name}/{name}_{number}.jpg" for name in ("aeroplane", "bus", "train") for number in (1, 2)]
    write_images(places["root"] / "validation", names)
    write_images(places["root"] / "train", ["bus/src_1.png"])
    (places["root"] / "validation/image_list.txt").write_text("".join(f"{name} 0\n" for name in names))
    write_captions(places["captions"], "validation", names)
    write_captions(places["captions"], "Real_World", [f"Oven/{number}.jpg" for number in range(9)])
    write_captions(places["captions"], "real_train", [f"{name}/1.jpg" for name in class_names("mini-domainnet")])
    return places


def test_table_ix_takes_visda_s_own_captions(visda):
    sffda.reproduce("visda", table="table-9", **visda)
    rows = read_csv(visda["output"] / "visda-table-9.csv", ("proxy", "measured"))
    assert rows[0] == ("explicit_matching", "100.00")
    (visda["captions"] / "blip3_captions_validation.json").unlink()
    with pytest.raises(sffda.UserError, match="named after real or validation and has the classes of visda"):
        sffda.reproduce("visda", table="table-9", **visda)


def test_visda_alone_is_normalised_with_imagenet_s_statistics(visda, unjudged):
    sffda.reproduce("visda", keep_weights=True, **visda | ONE_RUN)
    run = only_run(visda["output"])
    processor = load(run).image_processor
    assert [*processor.image_mean, *processor.image_std] == [0.485, 0.456, 0.406, 0.229, 0.224, 0.225]
    assert read_json(run / "metrics.json")["captioned"] == 6
    changed = {name for name in packaged() if "normalize" in read_config(name)}
    assert changed == {"visda/dssg", "visda/real-rn101", "visda/real-vitb16"}


def test_a_collapsed_run_keeps_its_accuracy_and_counts_in_the_mean(office, monkeypatch):
    faults = iter([None, None, "it uses 1 class", "it uses 1 class"])  # for each seed's two heads
    monkeypatch.setattr("sffda.evaluation.checks.collapse", lambda *_: next(faults))
    accuracies = iter([80.0] * 3 + [10.0] * 3)  # for each seed's three heads
    monkeypatch.setattr("sffda.run.scoring.score", lambda *inputs: score(*inputs) | {"accuracy": next(accuracies)})
    printed = sffda.reproduce("office-31", **office | {"seed": [1, 2]})
    sound, collapsed = map(read_json, sorted((office["output"] / "runs").glob("*.json")))
    assert (sound["status"], collapsed["status"], collapsed["last"]["accuracy"]) == ("finished", "collapsed", 10)
    table = office["output"] / "office-31-main.csv"
    assert figures(table, "last epoch", "image-only", "runs", "collapsed") == [45, 45, 2, 1]
    assert "1 of 2 runs collapsed" in printed


def test_a_real_collapse_is_scored_only_when_that_is_asked_for(clip, photos, captions):
    options = {"captions": captions, "model": clip, "method": "dssg-pac", "learning_rate": 1.0, "max_steps": 8}
    with pytest.raises(sffda.UserError, match="Training collapsed"):
        sffda.adapt(photos, **options)
    result = sffda.adapt(photos, keep_collapsed=True, **options)
    heads = result.metrics["heads"]
    assert result.metrics["collapsed"] and "Training collapsed" in result.summary()
    assert heads["image-only"]["accuracy"] < heads["zero-shot"]["accuracy"]


def test_office_home_s_protocols_keep_the_first_25_classes_of_the_alphabet(tmp_path):
    everything = class_names("office-home")
    first = sorted(everything, key=str.lower)[:25]
    names = [f"{name}/00001.jpg" for name in everything]
    write_images(tmp_path / "Real World", names)
    write_list(tmp_path / "list.txt", "Real World", names, everything[::-1])  # Some published lists number otherwise.
    for data in ("Real World", "list.txt"):
        partial = Settings.gather({"data": tmp_path / data}, "office-home/partial").run
        target = load_target(partial.data, **partial.data_options)
        assert sorted(Path(name).parent.name for name in target.file_names) == first and partial.classes == everything

        known = read_config("office-home/open")["classes"]
        target = load_target(tmp_path / data)
        labels = target.labels([*known, "unknown"], open_set=True)
        folders = [Path(name).parent.name for name in target.file_names]
        assert known == first and labels == [first.index(name) if name in first else 25 for name in folders]


def test_the_papers_configs_name_openai_s_weights():
    weights = {
        "vitb16": "timm/vit_base_patch16_clip_224.openai",
        "rn50": "timm/resnet50_clip.openai",
        "rn101": "timm/resnet101_clip.openai",
    }
    for name in packaged():
        if "dpc" in name and not name.startswith("ablations/"):
            assert read_config(name)["model"] == weights["vitb16"]
        elif (backbone := name.rpartition("-")[2]) in weights:
            assert read_config(name)["model"] == weights[backbone]


ON_THE_HUB = """
import json, sys, sffda

options = json.loads(sys.argv[1]) | {"root": "me/office-home", "seed": 1, "backbone": "vitb16"}
sffda.reproduce("office-home", captions="blip3", domain="real-world", method="dssg", output="out", **options)
sffda.reproduce("office-home", table="dpc-partial", domain="art-to-real-world", output="dpc", **options)
try:
    sffda.reproduce("office-home", captions="blip3", domain="product", **options)
except sffda.UserError as error:
    print(error)
"""


def as_parquet(root):
    """As `Dataset.push_to_hub` stores a folder's images: each with its file name, but without its folders."""
    files = sorted(root.glob("*/*/*.jpg"))
    columns = {
        "image": [{"bytes": file.read_bytes(), "path": file.name} for file in files],
        "label": [file.parent.name.replace("_", " ") for file in files],
        "domain": [file.parent.parent.name for file in files],
    }
    table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).class_encode_column("label")
    table.to_parquet(root / "table.parquet")
    return (root / "table.parquet").read_bytes()


def test_a_hub_dataset_is_the_root(hub, speller, tmp_path):  # noqa: F811
    names = [f"{name}/00001.jpg" for name in class_names("office-home")]
    write_images(tmp_path / "data/Art", names)
    write_images(tmp_path / "data/Real World", [*names, "Bed/00002.jpg"])
    write_captions(tmp_path / "blip3", "Real_World", [*names, "Bed/00002.jpg"])
    hub.repos["datasets/me/office-home"] = {"train-00000-of-00001.parquet": as_parquet(tmp_path / "data")}
    hub.private["me/office-home"] = False
    options = BRIEF | {"model": str(speller), "source_backbone": str(tiny.write_vit(tmp_path / "vit"))}
    done = hub.run("-c", ON_THE_HUB, json.dumps(options))
    assert "me/office-home has no domain product, only 'Art', 'Real World'" in done.stdout

    metrics = read_json(only_run(tmp_path / "out") / "metrics.json")
    assert (metrics["images"], metrics["captioned"], metrics["labelled"]) == (66, 66, 66)
    assert metrics["caption_proxies"]["explicit_matching"] == 100  # Each caption names its own image's class.
    assert read_json(only_run(tmp_path / "dpc") / "metrics.json")["images"] == 26
