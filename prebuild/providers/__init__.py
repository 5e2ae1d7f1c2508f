"""Ops come from providers. Each provider is a folder, and only this package may import it.

Every process that imports a patched module imports this one, so it holds nothing. Start at `base.py`.
"""
