"""sffda deletes or replaces only what it wrote, and only while nobody has changed it."""

import os
import shutil

import pytest
import torch
from safetensors.torch import save, save_file

import sffda
from sffda.features.cache import FeatureCache
from sffda.manifest import MANIFEST
from tests import killing
from tests.helpers import command, load
from tests.shapes import SHAPES

HASH = "0123456789abcdef" * 2


@pytest.fixture
def adapt(clip, photos, tmp_path):
    return lambda **options: sffda.adapt(photos, model=clip, output=tmp_path / "out", overwrite=True, **options)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_cache_spares_the_users_files_in_its_folder(clip, photos, cache, monkeypatch):
    for name in ("captions/mine.jsonl", "embeddings/run 1/all.npy", f"embeddings/{HASH}/{HASH}", "activations/a"):
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("mine" * 100)
    save_file({"mine": torch.ones(9)}, cache / f"embeddings/{HASH}/{HASH[::-1]}")
    mine = contents(cache)
    (cache / f"embeddings/{HASH}/{'f' * 32}").write_bytes(save({"value": torch.ones(9)}))  # as 0.3.0 wrote them
    sffda.adapt(photos, model=clip)
    assert len(contents(cache)) == len(mine) + 3  # that file, and a shard with its index
    command("cache", "--clear")
    assert contents(cache) == mine and FeatureCache().size() == 0

    monkeypatch.setenv("SFFDA_CACHE_GB", "0")
    sffda.adapt(photos, model=clip)
    assert contents(cache) == mine


def test_a_cache_entry_with_damaged_values_is_computed_again(clip, photos, cache):
    expected = sffda.predict(clip, photos)
    for file in cache.glob("*/*/*"):
        file.write_bytes(file.read_bytes()[:-40] + b"\x3f" * 40)
    assert sffda.predict(clip, photos) == expected


def test_overwriting_keeps_each_changed_file_and_no_other(adapt, tmp_path):
    out = tmp_path / "out"
    adapt()
    sffda.report(out)
    sheet = "file_name,label,notes\r\ncircle/000.png,circle,\r\n"
    (out / "to-label.csv").write_bytes(sheet.encode())
    (out / "README.md").write_text("mine")
    adapt(classes=SHAPES[:3])
    assert (out / "to-label-earlier-1.csv").read_bytes() == sheet.encode()
    assert contents(out / "earlier-1") == {"README.md": b"mine"}
    assert not (out / "report.html").exists() and load(out).class_names == SHAPES[:3]
    adapt()
    assert not (out / "earlier-2").exists() and not (out / "to-label-earlier-2.csv").exists()


def test_a_folder_without_a_manifest_has_its_files_set_aside(adapt, tmp_path):
    out = tmp_path / "out"
    adapt()
    (out / MANIFEST).unlink()
    (out / "report.html").write_text("old")
    before = contents(out)
    adapt(classes=SHAPES[:3])
    assert set(before.values()) <= set(contents(out).values())
    assert not (out / "report.html").exists() and (out / "earlier-1/config.json").read_bytes() == before["config.json"]


def test_a_readme_added_to_an_interrupted_run_is_kept(clip, photos, tmp_path):
    line = "adapt", photos, "--model", clip, "--output", tmp_path / "out"
    assert killing.run(line, tmp_path, kill_at=3) < 0
    (tmp_path / "out/README.md").write_text("mine")
    assert killing.run(line, tmp_path) == 0
    assert (tmp_path / "out/earlier-1/README.md").read_text() == "mine"


def test_one_commands_result_is_not_stale_for_another(adapt, photos, tmp_path):
    sffda.dataset(photos, output=tmp_path / "out")
    before = contents(tmp_path / "out")
    adapt()
    assert {before["README.md"], before["target-00000.parquet"]} <= set(contents(tmp_path / "out").values())


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_corrected_predictions_are_kept(clip, photos, tmp_path, flags):
    output = tmp_path / "p.csv"
    command("predict", clip, photos / "cross", "--classes=circle,cross", "--output", output)
    command("predict", clip, photos, "--output", output, *flags)
    assert [path.name for path in tmp_path.glob("*.csv")] == ["p.csv"]
    fresh = output.read_text()
    output.write_text(corrected := fresh.replace(",circle,", ",cross,", 1))
    command("predict", clip, photos, "--output", output, *flags)
    assert (output.read_text(), (tmp_path / "p-earlier-1.csv").read_text()) == (fresh, corrected)


def test_a_report_keeps_a_page_that_is_not_its_own(adapt, tmp_path):
    adapt()
    (tmp_path / "index.html").write_text("mine")
    sffda.report(tmp_path / "out", output=tmp_path / "index.html")
    assert (tmp_path / "index-earlier-1.html").read_text() == "mine"


def test_a_pipe_is_not_renamed(clip, photos, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SystemExit, match="no plain file"):
        command("predict", clip, photos, "--output", tmp_path / "pipe", "--overwrite")


def test_the_weights_have_the_mode_of_their_neighbours(adapt, tmp_path):
    adapt().model.save_pretrained(tmp_path / "saved")
    for folder in (tmp_path / "out", tmp_path / "saved"):
        assert (folder / "model.safetensors").stat().st_mode == (folder / "config.json").stat().st_mode


def test_a_cut_record_is_one_line(adapt, photos, tmp_path):
    adapt()
    for name in ("metrics.json", "run.yaml"):
        copy = shutil.copytree(tmp_path / "out", tmp_path / f"cut-{name}")
        (copy / name).write_bytes((copy / name).read_bytes()[:60])
        with pytest.raises(SystemExit, match=rf"^[^\n]*/{name}[^\n]*$"):
            command("report", copy)
    with pytest.raises(SystemExit, match=r"metrics\.json, line \d"):
        command("evaluate", tmp_path / "cut-metrics.json", photos, "--against", tmp_path / "out")
