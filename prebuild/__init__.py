"""Compile DeepSpeed's ops once, so that no node compiles at train time.

The public surface is the command line, the settings, the stored formats and `dsprebuild.errors`.
Every other module is internal.
"""
