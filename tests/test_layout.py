import ast
import subprocess
import sys
from pathlib import Path

import pytest

import sffda
from tests.helpers import run
from tests.shapes import SHAPES

PACKAGE = Path(sffda.__file__).parent
# A module may import from its own folder and from the layers before its own.
LAYERS = [
    {"__init__", "errors", "losses", "models"},
    {"files", "hashing", "distributed"},
    {"manifest", "progress", "hardware", "config"},
    {"data"},
    {"encoders"},
    {"fast"},
    {"classifiers"},
    {"features", "methods"},
    {"solvers"},
    {"evaluation"},
    {"hub"},
    {"training", "captioners"},
    {"run"},
    {"exports"},
    {"api", "reporting", "reviewing"},
    {"reproduction"},
    {"cli"},
    {"__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


WITH_TRANSFORMERS = {
    "torch",
    "transformers",
    "huggingface_hub",
    "numpy",
    "safetensors",
    "yaml",
    "PIL",
}  # what its pipeline needs


def imports(path, optional=True):
    """As in transformers' own check of a checkpoint's code, an import is `optional` inside `try`."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    tried = {inner for node in nodes if isinstance(node, ast.Try) for inner in ast.walk(node)}
    for node in nodes if optional else set(nodes) - tried:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.mark.parametrize("path", sorted(PACKAGE.rglob("*.py")), ids=lambda path: str(path.relative_to(PACKAGE)))
def test_imports_run_one_way(path):
    home = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
    used = {name[1] for name in imports(path) if name[0] == "sffda" and name[1:]}
    assert [name for name in used if name != home and LEVELS.get(name, -1) >= LEVELS[home]] == []
    if home == "models":
        assert not used
        assert {name[0] for name in imports(path, optional=False)} <= {*WITH_TRANSFORMERS, *sys.stdlib_module_names}


def test_every_folder_has_its_place():
    assert {path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or any(path.glob("*.py"))} == LEVELS.keys()


def test_prediction_imports_no_training():
    program = "import sys, sffda; sffda.predict; print([name for name in sys.modules if 'sffda.training' in name])"
    assert run("-c", program).stdout == "[]\n"


WITHOUT_US = """
import sys
sys.modules["sffda"] = None
from transformers import pipeline
best = pipeline("image-classification", model=sys.argv[1], trust_remote_code=True)(sys.argv[2])[0]
print(best["label"], best["score"])
"""


def test_a_checkpoint_classifies_where_sffda_is_not_installed(backbone, photos, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    sffda.adapt(photos, model=backbone, classes=SHAPES, output=tmp_path / "out")
    image = photos / "cross/001.png"
    done = subprocess.run([sys.executable, "-c", WITHOUT_US, tmp_path / "out", image], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (label, score), (expected,) = done.stdout.split(), sffda.predict(tmp_path / "out", image)
    assert (label, float(score)) == (expected["label"], pytest.approx(expected["score"], abs=1e-3))
