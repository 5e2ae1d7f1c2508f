"""Packages that compile in their `setup.py`. Each is served as a whole wheel, which is installed and never patched."""
