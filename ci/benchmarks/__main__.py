"""Prints the rows of docs/reference/performance.md. Run it on an idle machine."""

import os
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

import lab

MODULES = ("hook", "extensions", "kernels", "compiling", "packages", "fixing", "server", "site", "scale")

for name in [name for name in os.environ if name.startswith(("DSPREBUILD_", "DS_")) and name != "DSPREBUILD_LAB"]:
    del os.environ[name]
os.environ["DSPREBUILD_BUILD_DIR"] = str(lab.BUILD_DIR)

print("| work | peer | ours | peer's | result |\n|---|---|---|---|---|", flush=True)
for name in sys.argv[1:] or MODULES:
    module, _, function = name.partition(".")
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="dsprebuild-benchmark-", dir="/var/tmp") as scratch:
        for row in getattr(import_module(f"benchmarks.{module}"), function or "measure")(Path(scratch)):
            print("|", " | ".join(row), "|", flush=True)
    print(f"{name} took {time.monotonic() - started:.0f} s.", file=sys.stderr)
