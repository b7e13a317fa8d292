"""DSSG-PAC, or another method by --method: accelerate launch recipes/dssg.py [the arguments of sffda adapt]"""

import sys

from sffda.cli import main

if __name__ == "__main__":
    main(["adapt", *sys.argv[1:]], method="dssg-pac")
