"""Publishers, `copy`, `revoke`, `gc` and `verify --repair` at once, interleaved at every storage call and killed.

Set DSPREBUILD_TEST_SEEDS to try more seeds than the few that each run has time for.
"""

import asyncio
import json
import math
import os
import re
import threading
from collections import Counter
from random import Random
from types import SimpleNamespace

import pytest
from granian.constants import Interfaces
from granian.server.embed import Server

from dsprebuild.cache import layout
from dsprebuild.cache.maintenance.copy import copy_cache
from dsprebuild.cache.maintenance.gc import clean_cache
from dsprebuild.cache.maintenance.retention import Limits
from dsprebuild.cache.maintenance.verify import Verifier
from dsprebuild.cache.publisher import Publisher
from dsprebuild.errors import CorruptError
from dsprebuild_server.access import Access
from dsprebuild_server.app import Site, make_app
from support.artifacts import STACK, listed_in, make_artifact, make_wheel, open_cache
from support.processes import free_port
from support.scheduler import Actor, Scheduler
from support.server import wait_for_port

SEEDS = int(os.environ.get("DSPREBUILD_TEST_SEEDS", 0))
TOKEN = "a-token-that-may-publish"
OTHER = STACK._replace(python="cp312")


class World:
    """A few artifacts that share pages, indexes and lists, what became of each, and what must hold at every moment."""

    def __init__(self, cache, folder, made, random):
        self.cache, self.folder, self.made, self.random = cache, folder, made, random
        self.accepted, self.revoked, self.removals = {}, {}, Counter()
        Publisher(cache).prepare()
        for record, file in random.sample(made, random.randint(1, 3)):
            self.publish(cache, record, file)
        self.files = {entry.path: cache.storage.read(entry.path) for entry in cache.storage.files("")}

    def actor(self, number, open_as_client):
        random, cache = self.random, self.cache
        record, file = random.choice(self.made)
        spared = [each.artifact.id for each, _ in self.made if random.random() < 0.2]
        name, work = random.choice(
            [
                *[("publish", lambda: self.publish(open_as_client(), record, file))] * 3,
                *[("gc", lambda: clean_cache(cache, Limits(max_size=0), spared, delete=True))] * 3,
                *[("repair", lambda: Verifier(cache, repair=True).run())] * 2,
                ("copy", lambda: self.copy(open_as_client(), record, file, number)),
                ("revoke", lambda: self.revoke(open_as_client(), record)),
            ]
        )
        dies_after = random.randrange(70) if random.random() < 0.35 else math.inf
        return Actor(name, work, random.randrange(1 + 30 * number), dies_after)

    def publish(self, cache, record, file):
        removals = self.removals[record.artifact.id]
        if self.random.random() < 0.3:
            Publisher(cache).prepare()
        try:
            Publisher(cache).publish(record, file)
        except CorruptError as error:  # A server gets the wheel before the manifest, and `gc` can come in between.
            if not (cache.storage.is_managed and re.search("Publish again|Upload .* first", str(error))):
                raise
        else:
            self._accept(record, removals)

    def copy(self, cache, record, file, number):
        Publisher(source := open_cache(self.folder / f"source-{number}", timeout=600)).publish(record, file)
        removals = self.removals[record.artifact.id]
        if copy_cache(source, cache).copied:
            self._accept(record, removals)

    def revoke(self, cache, record):
        Publisher(cache).revoke(record)
        self.revoked[record.artifact.id] = record

    def after_write(self, actor, path):
        before, data = self.files.pop(path, None), self.cache.storage.read(path)
        if data is not None:
            self.files[path] = data
        if path.startswith(layout.MANIFESTS) and before and not data:
            self.accepted.pop(layout.id_of(path), None)
            self.removals[layout.id_of(path)] += 1
        faults = [*self.faults_of_write(actor, path, before, data), *self.faults()]
        assert faults == [], f"after {actor.name} wrote {path}"

    def faults_of_write(self, actor, path, before, data):
        if path.startswith(layout.MANIFESTS):
            if before and not data and (actor.name != "gc" or path.endswith(layout.REVOKED_SUFFIX)):
                yield "it was removed"
            if data and not before and actor.name not in ("publish", "copy", "revoke"):
                yield "it was brought back"
        for record, _ in self.made:
            is_added = path == layout.indexes_of(record)[0] and _has(data, record) and not _has(before, record)
            if is_added and layout.manifest(record.artifact) not in self.files:
                yield f"{record.artifact} is listed again"

    def faults(self):
        for record, _ in self.made:
            index, page, ops, stacks = (self.files.get(path) for path in layout.indexes_of(record))
            artifact, downloads = record.artifact, {layout.wheel(record.wheel), layout.wheel_metadata(record.wheel)}
            is_revoked = artifact.id in self.revoked
            is_wanted = artifact.id in self.accepted and layout.revocation(artifact) not in self.files
            if (_has(index, record) or _has(page, record)) and not downloads <= self.files.keys():
                yield f"{artifact} is listed without its wheel"
            if (is_wanted or is_revoked) and not (_names(stacks, artifact.stack.key) and _names(ops, artifact.op)):
                yield f"no list leads to {artifact}"
            if is_wanted and not (_has(index, record) and _has(page, record)):
                yield f"{artifact} is lost"
            if is_revoked and (_has(index, record) or artifact.id not in json.loads(index)["revoked"]):
                yield f"{artifact} is no longer revoked"

    def _accept(self, record, removals):
        if self.removals[record.artifact.id] == removals:  # Otherwise `gc` has chosen it already.
            self.accepted[record.artifact.id] = record


def _names(data, name):
    return name in json.loads(data)["names"]


def _has(data, record):
    return record.wheel.filename.encode() in (data or b"")


@pytest.fixture
def made(tmp_path):
    traits = [{}, {"symbols": {"GLIBC": (2, 17)}}, {"op": "cpu_adam"}, {"stack": OTHER}]
    return [make_wheel(tmp_path / "made", make_artifact(**each)) for each in traits]


@pytest.fixture
def scheduler(monkeypatch):
    return Scheduler(monkeypatch)


@pytest.fixture
def serve(scheduler, tmp_path):
    """Gives each actor a server of its own at one address, so that none waits for a lock inside another's."""
    apps = {}

    async def dispatch(scope, receive, send):
        await apps[scheduler.current](scope, receive, send)

    def connect(cache):
        apps[scheduler.current] = make_app(Site(cache, Access(TOKEN, ()), [], 10**6, None), tmp_path)
        clients.append(open_cache(f"http://127.0.0.1:{port}", token=TOKEN, timeout=600))
        return clients[-1]

    clients, port, loop = [], free_port(), asyncio.new_event_loop()
    server = Server(dispatch, port=port, interface=Interfaces.ASGINL, websockets=False, log_enabled=False)
    thread = threading.Thread(target=loop.run_until_complete, args=[server.serve()], daemon=True)
    thread.start()
    wait_for_port(port, SimpleNamespace(poll=lambda: None if thread.is_alive() else 1, args="The server"))
    yield connect
    for client in clients:
        client.storage.close()
    loop.call_soon_threadsafe(server.stop)
    thread.join()
    loop.close()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seeds"), [("directory", 30), ("s3", 3), ("server", 10)])
def test_nothing_is_lost_or_brought_back_in_any_order(kind, seeds, scheduler, made, make_cache, request, tmp_path):
    connect = request.getfixturevalue("serve") if kind == "server" else lambda cache: cache
    removed = kept = 0
    for seed in range(SEEDS or seeds):
        print("seed", seed)
        random = Random(f"{kind} {seed}")
        cache = open_cache(make_cache("s3" if kind == "s3" else "directory", f"{seed}/cache"), timeout=600)
        world = World(cache, tmp_path / str(seed), random.sample(made, random.randint(3, 4)), random)
        actors = [world.actor(number, lambda cache=cache: connect(cache)) for number in range(7)]
        scheduler.run(actors, random, world.after_write)
        for actor in actors:
            if actor.error:
                raise actor.error
        assert list(world.faults()) == []

        # Whatever the killed ones left is no damage, and the next commands finish it.
        Publisher(cache).prepare()
        clean_cache(cache, Limits(), delete=True)
        assert Verifier(cache).run().problems == []
        listed = {record.artifact.id for record in listed_in(cache)}
        revoked = {each.artifact.id for each, _ in made if layout.revocation(each.artifact) in world.files}
        assert world.accepted.keys() - revoked <= listed and not listed & revoked
        cache.storage.close()
        removed, kept = removed + world.removals.total(), kept + len(listed)
    assert removed and kept, "The seeds have tried too little."
