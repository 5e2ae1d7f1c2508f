"""This package builds the whole wheel of a package that compiles in its `setup.py`. Start at `build.py`."""
