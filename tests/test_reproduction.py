import json
import shutil

import pytest

import sffda
from sffda.config.files import packaged, read_config
from sffda.config.settings import Settings
from sffda.errors import CollapseError
from sffda.files import read_csv
from sffda.reproduction import grid, runs
from tests import shapes, tiny
from tests.helpers import ROOT, command
from tests.test_methods import OWN_METHOD

BRIEF = {"max_steps": 1, "batch_size": 4}


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    return tiny.write_speller(tmp_path_factory.mktemp("speller"))


def write_domain(folder, class_names):
    """One image of each class. Returns the captions, keyed as the released ones are."""
    captions = {}
    for name, (image, _, caption) in zip(
        class_names, shapes.samples(len(class_names), seed=len(folder.name)), strict=True
    ):
        (folder / name).mkdir(parents=True)
        image.save(folder / name / "1.png")
        captions[f"/home/user/data/{folder.name}/{name}/1.png"] = (
            f"{caption} {name.replace('_', ' ') * (len(name) % 2)}"
        )
    return captions


@pytest.fixture(scope="module")
def task(speller, tmp_path_factory):
    """Options that put tiny inputs under a config of any benchmark."""
    made, vit = {}, tiny.write_vit(tmp_path_factory.mktemp("vit"))

    def options(config, method):
        benchmark = config.partition("/")[0]
        names = (
            read_config("office-home/classes" if benchmark == "office-home" else config).get("classes") or shapes.SHAPES
        )
        classes = tuple(read_config(config).get("classes", names))
        if classes not in made:
            folder = made[classes] = tmp_path_factory.mktemp("task")
            (folder / "captions.json").write_text(json.dumps(write_domain(folder / "images", names)))
            sffda.source_model(folder / "images", classes=classes, model=vit, output=folder / "source")
        inputs = (
            {"source_model": made[classes] / "source"}
            if method == "dpc"
            else {"captions": made[classes] / "captions.json"}
        )
        return inputs | BRIEF | {"data": made[classes] / "images", "model": speller, "method": method}

    return options


@pytest.mark.parametrize("config", packaged())
def test_every_shipped_config_takes_a_step(config, task, unjudged):
    result = sffda.adapt(config=config, **task(config, read_config(config).get("method", "dssg")))
    assert len(result.metrics["losses"]) == 1


@pytest.mark.parametrize("table", ["figure-3", "figure-4", "figure-7", "figure-8", "dpc-figure-5"])
def test_every_swept_value_takes_a_step(table, task, unjudged):
    cells = grid.cells(
        "office-31", table, domains=["amazon-to-dslr" if "dpc" in table else "dslr"], backbones=["vitb16"]
    )
    for cell in cells:
        asked = sffda.adapt(config=cell.configs, **task(cell.configs[0], cell.method) | cell.options).run["asked"]
        assert cell.options.items() <= asked.items()
    assert cells


def test_the_configs_are_table_xi():
    def read(name):
        settings = Settings.gather({"data": "photos"}, name)
        weights = (settings.method[f"{loss}_weight"] for loss in ("contrastive", "self_training", "distillation"))
        assert settings.training.head_learning_rate == pytest.approx(1000 * settings.training.learning_rate)
        return len(settings.run.classes), settings.training.epochs, settings.training.learning_rate, *weights

    assert read("office-31/amazon-rn50") == (31, 40, 3e-6, 0.5, 0.1, 0.5)
    assert read("office-31/webcam-vitb16") == (31, 120, 3e-6, 0.5, 0.1, 0.5)
    assert read("office-home/art-vitb16") == (65, 75, 3e-6, 1.0, 0.05, 0.2)
    assert read("mini-domainnet/real-rn50") == (126, 10, 6e-7, 0.3, 0.2, 0.4)
    assert read("visda/real-rn101") == (12, 5, 5e-8, 1.0, 1.0, 0.1)
    assert read_config("office-home/open")["classes"][::24] == ["Alarm_Clock", "Fork"]


@pytest.mark.parametrize("table", [name for name, each in grid.facts("tables").items() if "rows" in each])
def test_every_cell_has_valid_settings_and_the_docs_list_its_table(table):
    for cell in grid.cells("office-home", table):
        Settings.gather(cell.options | {"data": "d"} | ({"source_model": "s"} if cell.source else {}), cell.configs)
    assert f"`{table}`" in (ROOT / "docs/reproducing.md").read_text("utf-8")


@pytest.fixture
def office(speller, tmp_path):
    (tmp_path / "captions").mkdir()
    for domain in ("amazon", "dslr", "webcam"):
        captions = write_domain(tmp_path / "data" / domain, read_config("office-31/classes")["classes"])
        (tmp_path / f"captions/blip3_captions_{domain}.json").write_text(json.dumps(captions))
    return {"root": tmp_path / "data", "captions": tmp_path / "captions", "output": tmp_path / "out", "model": speller}


def test_a_grid_is_checked_run_once_and_tabled(office, unjudged, monkeypatch):
    options, started = office | BRIEF | {"backbone": "vitb16", "method": "dssg,dssg-pac", "seed": [1, 2]}, []
    plan = sffda.reproduce("office-31", dry_run=True, **options)
    assert plan.count("| to do") == 12 and "| 31     | 498 " in plan and "image count, zero-shot" in plan
    assert not office["output"].exists()

    def run(settings, real=runs.run):
        started.append(settings.run.output)
        if len(started) == 2:
            raise CollapseError("Training diverged.")
        if len(started) == 5:
            raise KeyboardInterrupt
        return real(settings)

    monkeypatch.setattr(runs, "run", run)
    with pytest.raises(KeyboardInterrupt):
        sffda.reproduce("office-31", **options)
    printed = sffda.reproduce("office-31", **options)
    assert len(started) == 13 and len(set(started)) == 12 and not list(office["output"].rglob("*.safetensors"))
    assert "differ from the paper's in: model, max_steps" in printed

    rows = read_csv(
        office["output"] / "office-31-main.csv", ("row", "domain", "paper", "collapsed", "last epoch", "deviation")
    )
    assert [row[:4] for row in rows[:4]] == [
        ("dssg", "amazon", "87.60", "1"),
        ("dssg", "dslr", "98.40", "0"),
        ("dssg", "webcam", "97.20", "0"),
        ("dssg", "mean", "94.40", "1"),
    ]
    survivor = json.loads((started[0] / "metrics.json").read_text())["heads"]["student"]["accuracy"]
    assert float(rows[0][4]) == pytest.approx(survivor / 2, abs=0.01) and "1 of 12 runs diverged" in printed
    first, second = (
        json.loads((folder / "metrics.json").read_text())["heads"]["student"]["accuracy"] for folder in started[2:4]
    )
    assert list(map(float, rows[1][4:])) == pytest.approx(
        [(first + second) / 2, abs(first - second) / 2**0.5], abs=0.01
    )
    costs = read_csv(office["output"] / "office-31-main-costs.csv", ("gflops", "steps_per_second", "paper's minutes"))
    assert len(costs) == 6 and float(costs[0][1]) > 0 and costs[0][2] == "6.50"

    sffda.reproduce("office-31", table="table-5", **options | {"method": "dssg"})
    assert len(started) == 13  # The tables share these runs.


def test_the_oracle_dpc_and_a_method_in_a_file_are_reproduced(office, unjudged, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(OWN_METHOD)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (office | BRIEF).items()]
    line = "reproduce", "office-31", *flags, "--seed=1", "--backbone=vitb16"
    command(*line, "--domain=dslr", "--table=table-12", "--method=baseline")
    assert "best epoch (oracle)" in capsys.readouterr().out
    command(*line, "--domain=dslr", f"--method={tmp_path}/mine.py:Pull", "--warmth=0.5")
    assert read_csv(tmp_path / "out/office-31-main.csv", ("row", "runs")) == [("Pull", "1")]
    command(*line, "--domain=amazon-to-dslr", "--table=dpc", "--source-backbone", tiny.write_vit(tmp_path / "vit"))
    assert read_csv(tmp_path / "out/office-31-dpc.csv", ("domain", "paper", "runs")) == [
        ("amazon-to-dslr", "96.90", "1")
    ]


def test_table_ix_needs_only_the_captions(office):
    shutil.rmtree(office.pop("root"))
    sffda.reproduce("office-31", table="table-9", domain="dslr", **office)
    rows = read_csv(office["output"] / "office-31-table-9.csv", ("proxy", "measured", "paper"))
    named = sum(len(name) % 2 for name in read_config("office-31/classes")["classes"])
    assert rows[0] == ("explicit_matching", f"{100 * named / 31:.2f}", "58.63") and all(map(all, rows))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "table-99"}, "There is no table 'table-99'"),
        ({"domain": "art"}, "There is no domain 'art'"),
        ({"root": None}, "needs a folder as --root"),
        ({"table": "dpc-open"}, "has no runs on office-31"),
    ],
)
def test_a_mistake_is_explained(office, options, message):
    with pytest.raises(sffda.UserError, match=message):
        sffda.reproduce("office-31", **office | options)
