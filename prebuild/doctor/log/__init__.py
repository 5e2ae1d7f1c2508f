"""Finds the root cause in a failed job's log.

bytes --reader--> windows --scan (rules)--> hits --diagnosis--> causes, symptoms, command --report--> text
"""

from .diagnosis import Diagnosis, Finding, diagnose
from .report import render, to_json

__all__ = ["Diagnosis", "Finding", "diagnose", "render", "to_json"]
