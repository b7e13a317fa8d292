"""DPC: accelerate launch recipes/dpc.py DATA --source-model ID [the other arguments of sffda adapt]"""

import sys

from sffda.cli import main

if __name__ == "__main__":
    main(["adapt", *sys.argv[1:]], method="dpc")
