"""A lock excludes other holders, and never makes a process wait for nobody."""

import errno
import os
import stat
import subprocess
import sys

import pytest

from dsprebuild.cache.locks import best_effort_lock
from support.processes import run, start


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new" / "lock"


def is_free(path):
    with best_effort_lock(path, wait=0) as in_time:
        return in_time


def test_a_waiter_says_so_and_gives_up(path):
    said = []
    with best_effort_lock(path, wait=0), best_effort_lock(path, wait=0.05, on_wait=lambda: said.append(1)) as in_time:
        assert (in_time, said) == (False, [1])
    assert is_free(path) and path.exists()


def test_other_users_may_lock_it_whatever_the_umask(path):
    path.parent.mkdir()
    umask = os.umask(0o077)
    try:
        with best_effort_lock(path, wait=0, mode=0o666):
            assert stat.S_IMODE(path.stat().st_mode) == 0o666
    finally:
        os.umask(umask)


def test_a_link_is_not_followed(tmp_path):
    (tmp_path / "lock").symlink_to("elsewhere")
    assert is_free(tmp_path / "lock")
    assert not (tmp_path / "elsewhere").exists()


_FAILING_FLOCK = """
#include <errno.h>
int flock(int descriptor, int operation) { errno = FAULT; return -1; }
"""
_LOCK_TWICE = """
import sys
from pathlib import Path
from dsprebuild.cache.locks import best_effort_lock

with best_effort_lock(Path(sys.argv[1]), wait=600, on_wait=lambda: sys.exit("waiting")) as first:
    with best_effort_lock(Path(sys.argv[1]), wait=600, on_wait=lambda: sys.exit("waiting")) as second:
        print(first, second)
"""


@pytest.mark.parametrize("fault", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_without_flock_nobody_waits(fault, tmp_path):
    (tmp_path / "flock.c").write_text(_FAILING_FLOCK)
    run("gcc", "-shared", "-fPIC", f"-DFAULT={fault}", "-o", tmp_path / "flock.so", tmp_path / "flock.c")
    (tmp_path / "lock").touch()  # as a host that has flock leaves it
    output = run(sys.executable, "-c", _LOCK_TWICE, tmp_path / "lock", variables={"LD_PRELOAD": tmp_path / "flock.so"})
    assert output.stdout == "True True\n"


_FORK_AND_DIE = """
import os, sys
from pathlib import Path
from dsprebuild.cache.locks import best_effort_lock

with best_effort_lock(Path(sys.argv[1]), wait=0):
    if os.fork():
        sys.stdin.readline()
        os._exit(0)
    if sys.argv[2] == "stays":
        print("ready", flush=True)
        os.read(int(sys.argv[3]), 1)
        os._exit(0)
print("ready", flush=True)
"""


@pytest.mark.parametrize("child", ["stays", "leaves"])
def test_a_forked_child_neither_keeps_nor_frees_the_lock(child, path):
    gate, opener = os.pipe()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [gate]}
    try:
        with start(sys.executable, "-c", _FORK_AND_DIE, path, child, gate, **pipes) as parent:
            assert parent.stdout.readline()
            assert not is_free(path)
            parent.stdin.close()
            parent.wait()
            assert is_free(path)
    finally:
        os.close(gate)
        os.close(opener)
