"""`python -m dsprebuild`."""

from .cli import main

main()
