"""A directory cache on a network filesystem: mounts that hang, stale handles, and waits for a lock."""

import builtins
import errno
import io
import os
import threading
import time
from pathlib import Path

import pytest

from dsprebuild.cache import layout
from dsprebuild.cache.locks import best_effort_lock
from dsprebuild.cache.storage import directory, watch
from dsprebuild.errors import UnreachableError
from dsprebuild.model.document import fingerprint
from support.artifacts import open_cache
from support.processes import dsprebuild

PATH = "builds/key/1.json"
# Each operation, a call to the filesystem that it makes, and what it gives.
OPERATIONS = {
    "read": (lambda storage: storage.read(PATH), (builtins, "open"), b"old"),
    "create": (lambda storage: storage.create("builds/key/2.json", b"new"), (os, "link"), True),
    "create again": (lambda storage: storage.create(PATH, b"new"), (os, "link"), False),
    "write": (lambda storage: storage.write(PATH, b"new"), (os, "fsync"), None),
    "update": (lambda storage: storage.update(PATH, lambda _: b"new"), (Path, "replace"), False),
    "delete": (lambda storage: storage.delete(PATH), (Path, "unlink"), None),
    "files": (lambda storage: [entry.path for entry in storage.files("builds/")], (os, "scandir"), [PATH]),
    "paths": (lambda storage: list(storage.paths("builds/")), (os, "scandir"), [PATH]),
    "folders": (lambda storage: storage.folders("builds/"), (os, "scandir"), ["key"]),
    "links": (lambda storage: list(storage.links("builds/")), (os, "scandir"), []),
    "paths_and_links": (lambda storage: storage.paths_and_links("builds/"), (os, "scandir"), ([PATH], [])),
    "is_linked": (lambda storage: storage.is_linked(PATH), (os, "lstat"), False),
}


@pytest.fixture
def storage(cache):
    cache.storage.write(PATH, b"old")
    return cache.storage


def before_each(patch, call, fault):
    real = getattr(*call)

    def faulty(*arguments, **options):
        fault()
        return real(*arguments, **options)

    patch.setattr(*call, faulty)


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_stale_handle_is_tried_again(name, storage):
    operation, call, expected = OPERATIONS[name]
    faults = [OSError(errno.ESTALE, "Stale file handle")] * 2

    def go_stale():
        if faults:
            raise faults.pop()

    with pytest.MonkeyPatch.context() as patch:
        before_each(patch, call, go_stale)
        assert operation(storage) == expected
    assert not faults and not list(storage.files(directory.DRAFTS))


def test_a_read_that_goes_stale_halfway_starts_over(storage, monkeypatch):
    class Replaced(io.BytesIO):
        def read(self, size):
            if not (data := super().read(size)):
                raise OSError(errno.ESTALE, "Stale file handle")
            return data

    files = [io.BytesIO(b"new"), Replaced(b"the start of the old one")]
    monkeypatch.setattr(directory, "open", lambda *arguments, **options: files.pop(), raising=False)
    assert storage.read(PATH) == b"new"


def test_a_handle_that_stays_stale_is_an_error_and_replaces_nothing(storage, monkeypatch):
    def stay_stale():
        raise OSError(errno.ESTALE, "Stale file handle")

    monkeypatch.setattr(directory, "_STALE_PAUSES", (0, 0))
    before_each(monkeypatch, (os, "link"), stay_stale)
    with pytest.raises(UnreachableError, match=r"Stale.*its filesystem"):
        storage.create("builds/key/2.json", b"new")
    assert storage.read("builds/key/2.json") is None


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_hung_mount_is_named_and_given_up_and_nothing_is_written_late(name, storage, capsys):
    """Nothing can take back the very call that the kernel holds, so each write hangs in the step before its rename."""
    operation, call, _ = OPERATIONS[name]
    call = {"create": (Path, "chmod"), "update": (os, "fsync")}.get(name, call)
    other_threads = set(threading.enumerate())
    impatient, healed = open_cache(storage.root, timeout=0.05).storage, threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        before_each(patch, call, lambda: isinstance(threading.current_thread(), watch._Helper) and healed.wait())
        with pytest.raises(UnreachableError, match=r"no answer.*its filesystem"):
            operation(impatient)
    assert f"Waiting for {storage.root}/" in capsys.readouterr().err
    healed.set()
    for helper in set(threading.enumerate()) - other_threads:
        helper.join()
    left = [(entry.path, storage.read(entry.path)) for entry in storage.files("builds/")]
    assert left == ([] if name == "delete" else [(PATH, b"old")])


def test_a_download_that_was_given_up_leaves_its_file_to_the_next_attempt(storage):
    other_threads, sink = set(threading.enumerate()), io.BytesIO()
    impatient, healed = open_cache(storage.root, timeout=0.05).storage, threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        before_each(
            patch, (builtins, "open"), lambda: isinstance(threading.current_thread(), watch._Helper) and healed.wait()
        )
        with pytest.raises(UnreachableError):
            impatient.download(PATH, sink, 10)
    sink.write(b"next")
    healed.set()
    for helper in set(threading.enumerate()) - other_threads:
        helper.join()
    assert sink.getvalue() == b"next"


def test_a_command_ends_although_a_read_never_does(tmp_path):
    (tmp_path / "cache").mkdir()
    os.mkfifo(tmp_path / "cache" / layout.MARKER)
    said = dsprebuild("list", variables={"DSPREBUILD_TIMEOUT": 1}, status=1, timeout=120).stderr
    assert f"Waiting for {tmp_path}/cache/{layout.MARKER}" in said and "within 1 s" in said


@pytest.mark.slow
def test_a_long_transfer_is_not_silence(tmp_path):
    def trickle():
        with open(tmp_path / "slow", "wb", buffering=0) as pipe:
            for _ in range(150):
                pipe.write(b"x")
                time.sleep(0.01)

    os.mkfifo(tmp_path / "slow")
    (writer := threading.Thread(target=trickle)).start()
    assert open_cache(tmp_path, timeout=1).storage.read("slow") == b"x" * 150
    writer.join()


def test_a_process_that_may_start_no_thread_still_reads(storage, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    storage.close()
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert storage.read(PATH) == b"old"


@pytest.mark.slow
def test_a_publisher_says_whose_lock_it_waits_for_and_then_goes_on(storage, monkeypatch, capsys):
    monkeypatch.setattr(watch, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(directory, "_LOCK_SECONDS", 1.5)
    with best_effort_lock(storage.root / ".locks" / fingerprint(PATH, 2), wait=0):
        storage.update(PATH, lambda _: b"new")
    assert f"lock on {storage.root}/{PATH}" in capsys.readouterr().err
    assert storage.read(PATH) == b"new"
