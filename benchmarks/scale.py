"""`sffda predict` and `sffda adapt` on tar shards, with 1,000 classes: python -m benchmarks.scale [IMAGES ...]

The model is a tiny CLIP with embeddings of 768, and no second encoder, so the cost is that of everything around it.
One image in a thousand is cut short.
"""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks import synthetic
from benchmarks.printing import header, row

SHARD_IMAGES = 10_000
CLASSES = 1_000

# A child inherits its parent's peak memory, so a small process stands between this one and the command.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def write_shards(folder: Path, count: int) -> None:
    folder.mkdir()
    for start in range(0, count, SHARD_IMAGES):
        with tarfile.open(folder / f"{start:07}.tar", "w") as shard:
            for number, content in enumerate(synthetic.tiny_images(min(SHARD_IMAGES, count - start), start), start):
                member = tarfile.TarInfo(f"{number:07}.ppm")
                member.size = 50 if number % 1000 == 999 else len(content)
                shard.addfile(member, io.BytesIO(content))


def measured(*arguments: object) -> list[str]:
    """The processor time and the peak memory of a command, with an empty cache."""
    with tempfile.TemporaryDirectory() as cache:
        line = [sys.executable, "-c", MEASURE, sys.executable, "-m", "sffda", *map(str, arguments)]
        seconds, kilobytes = subprocess.check_output(line, env=os.environ | {"SFFDA_CACHE": cache}).split()
    return [f"{float(seconds):.0f} s", f"{int(kilobytes) * 1024 / 1e9:.2f} GB"]


def count_rows(predictions: Path) -> str:
    with predictions.open() as file:
        return f"{sum(1 for _ in file) - 1:,}"


def main(work: Path, counts: list[int]) -> None:
    model = synthetic.write_backbone(work / "model", "clip", tiny=True)
    (work / "classes.json").write_text(json.dumps(synthetic.class_names(CLASSES)))
    options = "--model", model, "--second-model", "none", "--classes", work / "classes.json"
    header("command", "images", "predicted", "processor time", "peak memory")
    for count in counts:
        shards, run, file = (work / f"{count}-{name}" for name in ("shards", "run", "predictions.csv"))
        write_shards(shards, count)
        cost = measured("adapt", shards, *options, "--output", run)
        row("adapt", f"{count:,}", count_rows(run / "predictions.csv"), *cost)
        cost = measured("predict", run, shards, "--output", file)
        row("predict", f"{count:,}", count_rows(file), *cost)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), list(map(int, sys.argv[1:])) or [1_000_000])
