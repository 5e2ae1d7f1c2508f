"""Finds the root cause in a failed job's log.

`window` cuts it into windows, `scan` runs the rules over them, `diagnosis` weighs the hits, `culprit` tells
whose code failed, `command` chooses the build, and `report` prints it all.
"""
