"""Each type of machine is a folder, with its facts in `MACHINE` and the reading of its CPU in `detect.py`."""

from __future__ import annotations

import os

from . import aarch64, x86_64
from .machine import Level as Level
from .machine import Machine as Machine

MACHINES = {machine.name: machine for machine in (x86_64.MACHINE, aarch64.MACHINE)}
HOST = os.uname().machine  # It may be one that we do not support.
