"""Starts in every Python of a job that must not compile. It needs no mount and no namespace.

The job's PATH has no compiler. This guard also refuses one that is named by its full path, as if the file were
missing, and lists every program that the job starts.
"""

import errno
import os
import shutil
import sys

from compilers import is_compiler

_LIST = os.environ["KIT_PROGRAMS"]
_ALLOWED = os.environ.get("KIT_ALLOWED")  # A job that runs Triton's kernels needs the ptxas that Triton brings.
_STARTS = ("subprocess.Popen", "os.exec", "os.posix_spawn", "os.system")


def guard(event, arguments):
    if event not in _STARTS:
        return
    program = os.fsdecode(arguments[0])
    words = [program]
    if event == "os.system":
        words = program.split()
    elif os.path.basename(program) in ("sh", "bash"):
        words += [word for argument in arguments[1] for word in os.fsdecode(argument).split()]
    names = [os.path.basename(word) for word in words]
    compiler = next((name for name in names if is_compiler(name) and name != _ALLOWED), None)
    with open(_LIST, "a") as listing:
        print(f"{compiler} (refused)" if compiler else " ".join(names[:1]), file=listing)
    if compiler:
        raise FileNotFoundError(errno.ENOENT, "The compilers are hidden", compiler)


if visible := [name for name in ("cc", "gcc", "c++", "g++", "clang", "nvcc", "ninja") if shutil.which(name)]:
    sys.exit(f"These are still on the PATH: {visible}")
open(_LIST, "a").close()
sys.addaudithook(guard)
