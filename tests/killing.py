"""Running a command in a process that kills itself just before one of its writes."""

import json
import multiprocessing
import os
import resource
import signal
import sys

from sffda.cli import main
from sffda.training import trainer

_CONTEXT = multiprocessing.get_context("forkserver")  # so that torch is imported once
_CONTEXT.set_forkserver_preload([__name__, "sffda.run.adapt", "sffda.captioners.local", "sffda.evaluation.accuracy"])


def run(line, folder, kill_at=None, max_file_size=None):
    """Returns the exit code. The cache is in `folder`, and so is writes.json: what a whole run wrote or renamed."""
    process = _CONTEXT.Process(target=_child, args=(list(map(str, line)), folder, kill_at, max_file_size))
    process.start()
    process.join()
    return process.exitcode


def _child(line, folder, kill_at, max_file_size):
    os.environ["SFFDA_CACHE"], trainer.SECONDS_BETWEEN_SAVES, writes = str(folder / "cache"), 0, []

    def watch(event, arguments):
        writing = event == "os.rename" or (event == "open" and bool({"w", "a"} & set(str(arguments[1]))))
        if writing and str(arguments[0]).startswith(str(folder)):
            if len(writes) == kill_at:
                os.kill(os.getpid(), signal.SIGKILL)
            writes.append(str(arguments[0]).removeprefix(str(folder)))

    if max_file_size:  # A write past this size fails, as on a full disk.
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_size, max_file_size))
    sys.stderr = (folder / "stderr").open("a", buffering=1)
    sys.addaudithook(watch)
    main(line)
    (folder / "writes.json").write_text(json.dumps(writes))
