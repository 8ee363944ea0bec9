"""One check of `python -m benchmarks.gpu --check`, with the stand-in as its GPU."""

import sys

from benchmarks.gpu import checks
from tests.backends.cuda.stand_in import stand_in_gpu

if __name__ == "__main__":
    with stand_in_gpu():
        checks.main(*sys.argv[1:])
