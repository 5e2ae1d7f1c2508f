"""`python -m dsprebuild`."""

import os
import sys
from contextlib import suppress

# `-m` puts the current folder first, where a project's own `inspect.py` would be run in place of Python's.
with suppress(OSError):
    if sys.path[0] == os.getcwd():
        del sys.path[0]

from .cli import main

main()
