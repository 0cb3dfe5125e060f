"""`python -m splice.compat`."""

import sys

from splice.ort.command import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
