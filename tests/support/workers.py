"""A site with workers and waiting ranks, and a stand-in for the compiler."""

import threading
import time

from dsprebuild.accelerators.arch import format_archs
from dsprebuild.accelerators.cuda.archs import parse_archs
from dsprebuild.builder.plan import Failure, Outcome, Plan
from dsprebuild.cache.publisher import Publisher
from dsprebuild.misses.inbox import open_inbox
from dsprebuild.misses.job import advise_job
from dsprebuild.misses.reporting import report_miss
from dsprebuild.misses.wait import wait_for_worker
from dsprebuild.model.selection import OpRequest
from dsprebuild.node.facts import Description, Node
from dsprebuild.resolver.resolver import Resolver
from dsprebuild.worker.environments import Environments
from dsprebuild.worker.worker import BuildOptions, Worker
from support.artifacts import open_cache, publish, settings, stand_in_environment
from support.misses import make_report

REQUEST = OpRequest("fused_adam", "cuda")


class Site:
    """`builds` lists the requests that reached the builder, which publishes what they ask for."""

    def __init__(self, folder):
        self.folder, self.cache = folder, open_cache(folder / "cache")
        self.environment = stand_in_environment(folder / "env")
        self.builds, self.broken, self.gate = [], set(), threading.Event()
        self.gate.set()
        Publisher(self.cache).prepare()

    def report(self, *op, **fields):
        open_inbox(self.cache.storage).add(report := make_report(*op, **fields))
        return report

    def worker(self, options=BuildOptions(), only_missed=False, timeout=60, allow=None):  # noqa: B008
        shared = settings(cache=self.cache, timeout=timeout, build_dir=self.folder / "build")
        given = Environments({"python": shared}, shared, allow)
        made = Worker(given, options, only_missed=only_missed)
        made._pause = 0.02
        return made

    def drain(self, **options):
        return list(self.worker(**options).drain())

    def run_jobs(self, jobs, sbatch, dry_run):
        self.builds += [job.request for job in jobs]
        for job in jobs:
            (logs := job.settings.build_dir / "logs").mkdir(parents=True, exist_ok=True)
            (logs / f"{len(self.builds)}.log").touch()
        self.gate.wait()
        return [self._outcome(job.request, job.environment) for job in jobs]

    def _outcome(self, request, environment):
        release = {"stack": environment.stack("deepspeed"), "version": environment.version_of("deepspeed")}
        traits = {"arch": format_archs(request.archs), "generation": len(self.builds), **release}
        good = [publish(self.cache, self.folder, op, **traits) for op in request.ops.names if op not in self.broken]
        bad = [Failure(op, "any hardware", "op.cpp:1: error: no") for op in request.ops.names if op in self.broken]
        return Outcome(Plan([], [], []), good, bad, self.folder / "build.log")

    def wait(self, timeout=60, environment=None, **flags):
        """Do what the hook does with on_miss = wait."""
        places = {"cache": self.cache, "store": self.folder / "store", "site_store": self.folder / "none"}
        given = settings(on_miss="wait", timeout=timeout, **places | flags)
        resolver = Resolver(given, Node(environment or self.environment, (), Description(parse_archs("8.0"), 3)))
        miss = resolver.obtain(REQUEST)
        report_miss(resolver, miss, advice := advise_job(resolver, miss))
        return wait_for_worker(resolver, miss, advice)

    def until_reported(self):
        while not open_inbox(self.cache.storage).reports():
            time.sleep(0.01)
