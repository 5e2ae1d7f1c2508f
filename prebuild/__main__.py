"""`python -m dsprebuild`."""

import os
import sys
from contextlib import suppress

# `-m` puts the current folder first, where a project's own `build.py` would be run in place of the library.
with suppress(OSError):
    if sys.path[0] == os.getcwd():
        del sys.path[0]

from .cli import main

main()
