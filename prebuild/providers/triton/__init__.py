"""This package serves the C modules that Triton compiles for itself: its helper, and its launchers up to 3.6.

Every process that imports Triton imports this module and `patch`, so neither imports anything heavy.
"""
