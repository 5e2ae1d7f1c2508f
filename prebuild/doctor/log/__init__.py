"""Finds the root cause in a failed job's log.

`reader` cuts it into windows, `scan` runs the rules over them, `diagnosis` weighs the hits, `culprit` tells
whose code failed, `command` chooses the build, and `report` prints it all.
"""

from .diagnosis import Diagnosis, Finding, diagnose
from .report import render, to_json

__all__ = ["Diagnosis", "Finding", "diagnose", "render", "to_json"]
