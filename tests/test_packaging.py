import shutil
import zipfile

from tests import tiny
from tests.helpers import ROOT, run


def test_the_wheel_is_whole_and_runs_the_demo_outside_the_checkout(tmp_path):
    shutil.copytree(ROOT / "sffda", tmp_path / "source/sffda", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    files = {file.relative_to(tmp_path / "source").as_posix() for file in tmp_path.glob("source/sffda/**/*.*")}
    run("-m", "build", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")  # the wheel, from the sdist
    (wheel,) = tmp_path.glob("*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("sffda/")} == files

    run("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel)
    outside = {"cwd": tmp_path, "PYTHONPATH": tmp_path / "site"}
    assert run("-c", "import sffda; print(sffda.__file__)", **outside).stdout.startswith(str(tmp_path / "site"))
    line = "adapt", "--model", tiny.write_speller(tmp_path / "model"), "--max-steps=1", "--learning-rate=1e-9"
    assert "on 200 labelled images" in run(tmp_path / "site/bin/sffda", *line, **outside).stdout
