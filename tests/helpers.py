import csv
import os
import subprocess
import sys
from pathlib import Path

import torch

import sffda
from sffda.cli import main
from sffda.files import format_csv

ROOT = Path(__file__).parents[1]
FILES = ROOT / "tests/files"
GENTLE = {"learning_rate": 1e-5, "head_learning_rate": 1e-4}  # DPC's rates for models as small as these
MASKS = {"mask_share": 0.15}
load = sffda.SffdaForImageClassification.from_pretrained


def load_whole(folder):
    """With the text tower that it may leave to its backbone."""
    model = load(folder)
    assert model.text
    return model


def same_weights(first, second):
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


def column(rows, name):
    return [row[name] for row in rows]


def rows_of(sheet):
    return list(csv.DictReader(sheet.read_text("utf-8-sig").splitlines()))


def fill_in(sheet, count=None):
    """Label the first rows by their folders, in capitals as a person might, and return their file names."""
    rows = [row | {"label": row["file_name"].partition("/")[0].upper()} for row in rows_of(sheet)[:count]]
    sheet.write_text(format_csv(rows))
    return column(rows, "file_name")


def command(*arguments):
    """Run the command line in this process."""
    main([str(argument) for argument in arguments])


def run(*arguments, check=True, cwd=None, **environment):
    """Run Python in another process. A variable set to None is removed."""
    variables = {name: str(value) for name, value in (os.environ | environment).items() if value is not None}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, env=variables, cwd=cwd
    )
    assert not (check and done.returncode), done.stderr
    return done


def pixels(count=3):
    return torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(0))
