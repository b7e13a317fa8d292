"""Sets that are too large to hold: parts, a sample within a budget, and shards that are read in place."""

import json
import shutil
import tarfile

import datasets
import pytest
import torch

import sffda
from sffda.api.predict import iterate_predictions
from sffda.data import loader
from sffda.data.sources import load_target
from sffda.evaluation import classifying
from sffda.features.table import Features
from sffda.files import read_csv
from sffda.run import budget
from sffda.solvers.linear_head import fit_linear_head
from sffda.solvers.problem import Problem
from sffda.solvers.solve import solve
from tests.helpers import column, command
from tests.shapes import SHAPES
from tests.test_hub import hub  # noqa: F401
from tests.test_processes import launch


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(classifying, "PART_IMAGES", 7)


@pytest.fixture
def shards(photos, tmp_path):
    """The same images as a folder of tar shards, and as one of parquet files."""
    for kind in ("tar", "parquet"):
        (tmp_path / kind).mkdir()
    for number, shape in enumerate(SHAPES):
        files = sorted((photos / shape).iterdir())
        with tarfile.open(tmp_path / f"tar/{number}.tar", "w") as shard:
            for file in files:
                shard.add(file, f"{shape}/{file.name}")
        images = [{"bytes": file.read_bytes(), "path": f"{shape}/{file.name}"} for file in files]
        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=SHAPES))
        table = datasets.Dataset.from_dict({"image": images, "label": [number] * len(files)}, features)
        table.to_parquet(tmp_path / f"parquet/train-{number}.parquet", batch_size=4)
    return tmp_path


def test_parts_give_the_predictions_of_the_whole_and_come_before_the_rest_is_read(clip, photos, tmp_path, monkeypatch):
    folder = shutil.copytree(photos, tmp_path / "photos")
    for number in range(9):  # more than a part
        (folder / f"circle/{number}-broken.png").write_text(str(number))
        (folder / f"circle/+{number}-broken.png").write_text(str(-number))
    shutil.copy(folder / "circle/000.png", folder / "triangle/é copy.png")
    expected = sffda.predict(clip, folder)
    monkeypatch.setattr(classifying, "PART_IMAGES", 7)
    monkeypatch.setenv("SFFDA_CACHE", str(tmp_path / "empty"))
    decoded = []
    decode = loader.decode
    monkeypatch.setattr(loader, "decode", lambda *arguments: decoded.append(1) or decode(*arguments))
    assert next(iterate_predictions(clip, folder))["label"] == expected[0]["label"] and len(decoded) == 14

    command("predict", clip, folder, "--output", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_bytes().startswith(b"\xef\xbb\xbffile_name,")
    written = read_csv(tmp_path / "p.csv", ["file_name", "label", "score"])
    assert [row[:2] for row in written] == [(row["file_name"], row["label"]) for row in expected]
    assert [float(row[2]) for row in written] == pytest.approx(column(expected, "score"), abs=2e-4)
    assert sffda.evaluate(clip, folder)["images"] == 41


def test_a_failure_after_the_first_part_leaves_the_earlier_file(clip, photos, tmp_path, monkeypatch, small_parts):
    command("predict", clip, photos, "--output", tmp_path / "p.csv")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    classify = classifying.classify
    monkeypatch.setattr(classifying, "classify", lambda *given: classify(*given) if given[2].rows[0] < 20 else 1 / 0)
    with pytest.raises(ZeroDivisionError):
        command("predict", clip, photos, "--output", tmp_path / "p.csv")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_past_its_budget_a_run_solves_on_a_sample_and_predicts_all(clip, photos, tmp_path, monkeypatch, small_parts):
    whole = sffda.adapt(photos, model=clip)
    per_image = 4 * (budget.FEATURE_COPIES * whole.model.vision.dim + budget.CLASS_TABLES * len(SHAPES))
    monkeypatch.setattr(budget, "BUDGET_BYTES", 24 * per_image)
    sampled = sffda.adapt(photos, model=clip, output=tmp_path)
    assert "a sample of 24 images" in sampled.summary() and "a sample" not in whole.summary()
    assert sampled.predictions == sffda.adapt(photos, model=clip, max_images=24).predictions
    assert column(sampled.predictions, "head").count("transductive") == 24 and len(sampled.predictions) == 40
    assert sampled.metrics["data_digest"] == whole.metrics["data_digest"] == load_target(photos).digest()
    assert sffda.adapt(photos, model=clip, max_images=100).predictions == whole.predictions
    solved = {row["file_name"]: row["label"] for row in sampled.predictions if row["head"] == "transductive"}
    assert {(row["file_name"], row["guess"]) for row in sffda.suggest(tmp_path, count=12)} <= solved.items()


def test_the_solver_makes_every_tensor_on_the_device_of_its_input():
    """A tensor that is made without a device lands on the default one, which here refuses to mix with the CPU's."""
    generator = torch.Generator().manual_seed(0)
    texts = torch.randn(4, 16, generator=generator)
    images = texts.repeat(30, 1) + torch.randn(120, 16, generator=generator)
    images[:10] = images[0]
    labels = torch.where(torch.arange(120) % 13 == 0, torch.arange(120) % 4, -1)
    features = Features(list(map(str, range(120))), {"backbone": images, "second": images.flip(1)})
    for given in ((None, None), (torch.ones(4) / 4, labels)):
        problem = Problem(features, images @ texts.T, *given)
        expected = solve(problem)
        head = fit_linear_head(images, expected.logits, texts)
        with torch.device("meta"):
            assert torch.equal(solve(problem).cpu().probs, expected.probs)
            assert torch.equal(fit_linear_head(images, expected.logits, texts)[0], head[0])


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_shards_are_read_in_place(clip, photos, shards, monkeypatch, kind):
    target = load_target(shards / kind, one_pass=True)
    assert not target.dataset.cache_files and not any(row["image"]["bytes"] for row in target.dataset)
    assert target.labels(SHAPES) == load_target(photos).labels(SHAPES)
    assert target.digest() == load_target(shards / kind).digest()
    expected = column(sffda.predict(clip, photos), "score")
    monkeypatch.setenv("SFFDA_WORKERS", "2")
    monkeypatch.setenv("SFFDA_CACHE", str(shards / "empty"))
    assert column(sffda.predict(clip, shards / kind), "score") == expected


def test_parquet_from_other_tools_is_read_in_place_as_when_it_is_copied(photos, tmp_path):
    files = sorted(photos.glob("*/*"))[:3]
    columns = {"label": ["a", "b", "a"], "tags": [["x"], [], ["x"]], "vector": [[0.5]] * 3}
    cells = {
        "bare": [*(file.read_bytes() for file in files[:2]), None],
        "mixed": [{"bytes": files[0].read_bytes(), "path": None}, {"bytes": None, "path": str(files[1])}, None],
    }
    for name, images in cells.items():
        datasets.Dataset.from_dict(columns | {"jpg": images}).to_parquet(file := tmp_path / f"{name}.parquet")
        for options in ({}, {"filter": "tags=['x']"}):
            ours, copied = (load_target(file, one_pass=each, **options) for each in (True, False))
            assert (ours.digest(), ours.clues) == (copied.digest(), copied.clues) and not ours.dataset.cache_files


def test_several_tars_are_named_as_their_folder_names_them(shards):
    assert load_target(sorted((shards / "tar").iterdir())).digest() == load_target(shards / "tar").digest()


def test_a_cut_shard_is_one_line(shards):
    (shards / "tar/2.tar").write_bytes((shards / "tar/2.tar").read_bytes()[:2048])
    with pytest.raises(sffda.UserError, match=r"^Cannot read the archive .*2\.tar"):
        load_target(shards / "tar")


OWN_SHARE = """
import json, pathlib, sys, time
from datetime import timedelta
import sffda, torch
from sffda import distributed
from sffda.data import archives, parquet, storage  # All read the labels of every parquet file, but not its images.
distributed.state()
torch.distributed.barrier()
torch.distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
assert distributed.run_on_main_process(lambda: time.sleep(2) or "solved") == "solved"
model, folder = sys.argv[1], pathlib.Path(sys.argv[2])
opened, open_file = set(), storage.open_file
storage.open_file = archives.open_file = lambda file: opened.add(pathlib.Path(file).name) or open_file(file)
results = [sffda.predict(model, folder / "tar"), sffda.adapt(folder / "parquet", model=model).predictions]
(folder / f"{distributed.state().process_index}.json").write_text(json.dumps([sorted(opened), *results]))
"""


def test_each_process_reads_its_own_shards_and_waits_for_the_other(clip, shards):
    (shards / "program.py").write_text(OWN_SHARE)
    launch(shards / "program.py", clip, shards)
    expected = [sffda.predict(clip, shards / "tar"), sffda.adapt(shards / "parquet", model=clip).predictions]
    for process, numbers in enumerate(["01", "23"]):
        opened, *results = json.loads((shards / f"{process}.json").read_text())
        assert opened == [*(f"{number}.tar" for number in numbers), *(f"train-{number}.parquet" for number in numbers)]
        assert [column(rows, "label") for rows in results] == [column(rows, "label") for rows in expected]


STREAMED = """
import json, os, sys, sffda
rows = [sffda.predict(sys.argv[1], f"me/{kind}", streaming=True) for kind in ("parquet", "tar")]
os.environ |= {"SFFDA_WORKERS": "2", "SFFDA_CACHE": "other"}
rows.append(sffda.adapt("me/parquet", model=sys.argv[1], method="zero-shot", streaming=True).predictions)
print(json.dumps(rows))
"""


def test_a_hub_dataset_is_streamed_without_a_download(hub, clip, photos, shards):  # noqa: F811
    for kind in ("parquet", "tar"):
        hub.repos[f"datasets/me/{kind}"] = {file.name: file.read_bytes() for file in (shards / kind).iterdir()}
        hub.private[f"me/{kind}"] = False
    expected = column(sffda.predict(clip, photos), "label")
    assert [column(rows, "label") for rows in json.loads(hub.run("-c", STREAMED, clip).stdout)] == [expected] * 3
    assert not [file for file in (shards / "home").rglob("*") if file.suffix in (".arrow", ".parquet", ".tar")]
    with pytest.raises(sffda.UserError, match="Leave out --streaming"):
        sffda.adapt(photos, model=clip, method="dssg", streaming=True)
