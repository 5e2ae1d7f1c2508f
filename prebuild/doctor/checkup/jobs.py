"""Checks of the training environment on this node."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator

from ...accelerators import has_gpus
from ...errors import BuildError, DsprebuildError, needing_extra
from ...hook import is_whole
from ...load.local import is_set_up
from ...lookups import fixes_for, for_job_from_here, look_up, usual_ops, without_other_packs
from ...machines import HOST
from ...model import HOOK_FILE
from ...model.package import name_of
from ...model.providers import kind_of
from ...model.request import BuildRequest, Target
from ...node.environment import Environment
from ...node.facts import Node
from ...package_lookups import look_up_installed
from ...providers.catalog import available_ops, required_providers, training_set, unasked_ops, warnings_about
from ...resolver.resolver import open_resolver
from ...settings import Settings
from ...settings.keys import read_signing_key
from ...versions import dotted
from .finding import RUN_FIX, Finding, Level, problem

_NAMES_SHOWN = 8


def check_hook(environment: Environment, settings: Settings) -> Iterator[Finding]:
    if error := environment.hook_problem:
        is_installed = environment.package_folders(HOOK_FILE)  # Python does not start it from there.
        yield problem("hook", error)._replace(fix=error.fix if is_installed else RUN_FIX)
    elif not all(is_whole(str(site)) for site in environment.path):
        text = "its install was interrupted, so DeepSpeed compiles"
        yield Finding("hook", Level.PROBLEM, text, RUN_FIX)
    elif settings.disable:
        text = f"it is turned off by {settings.origins['disable']}, so DeepSpeed compiles"
        yield Finding("hook", Level.WARNING, text, "Remove that setting.")
    elif not _is_set_up(environment, settings):
        text = "it is installed, but nothing is set up for this environment, so DeepSpeed compiles what is not built"
        yield Finding("hook", Level.WARNING, text, RUN_FIX)
    else:
        setting = environment.providers[0].miss_setting
        yield Finding("hook", Level.OK, f"active, with {setting} = {getattr(settings, setting)}")
    if environment.older_hook and not environment.site_wheel:
        text = f"it is that of dsprebuild {environment.older_hook}, which may not do all that this release reports"
        yield Finding("hook", Level.WARNING, text, RUN_FIX)
    for cause, fix in warnings_about(environment):
        yield Finding("hook", Level.WARNING, cause, fix)


def _is_set_up(environment: Environment, settings: Settings) -> bool:
    return all(is_set_up(settings, environment.path, each.kind) for each in required_providers(environment))


def check_ops(environment: Environment, settings: Settings, accelerator: str) -> Iterator[Finding]:
    if not (roots := {each.kind.name: each.root for each in required_providers(environment)}):
        return
    resolver = open_resolver(environment._replace(roots=roots), settings)
    ops = sorted({*usual_ops(resolver, accelerator), *unasked_ops(environment, accelerator)})
    lookups = [for_job_from_here(each, environment) for each in look_up(resolver, accelerator, ops)]
    may_build = settings.signing_key or not settings.trusted_keys
    if hits := [lookup.op for lookup in lookups if lookup.artifact]:
        yield Finding("ops", Level.OK, f"this node can load {', '.join(hits)}")
    if misses := [lookup for lookup in lookups if not lookup.artifact]:
        stops_jobs = settings.on_miss == "error" and not settings.disable and _is_set_up(environment, settings)
        level = Level.PROBLEM if stops_jobs else Level.WARNING
        text = f"no {', '.join(miss.op for miss in misses)} fits; for {misses[0].op}, {misses[0].reason}"
        is_plain = all(each.miss and each.miss.is_curable and not each.miss.is_untrusted for each in misses)
        fix = RUN_FIX if is_plain and may_build else "\n".join(fixes_for(misses))
        is_whole_set = ops == sorted(training_set(environment, accelerator)) and not hits
        yield Finding("ops", level, text, fix, () if is_whole_set else tuple(each.op for each in misses))
    elif unbuilt := [op for op in training_set(environment, accelerator) if op not in ops]:
        text = f"not built, so a job that needs one would fail: {', '.join(unbuilt)}"
        fix = RUN_FIX if may_build else "If your jobs need one, ask a holder of the site's key to build it."
        yield Finding("ops", Level.WARNING, text, fix, tuple(unbuilt))
    if has_gpus(accelerator) and not resolver.node.gpus:
        text = "no GPU is visible, so no arch was checked, and a job here would need the cpu accelerator's ops"
        yield Finding("ops", Level.WARNING, text, "Run this on a GPU node, or try `dsprebuild status --arch ARCH`.")


def check_extensions(environment: Environment, settings: Settings, accelerator: str) -> Iterator[Finding]:
    """Check the ops of the other providers. A job may compile those, so their lack matters only with no compiler."""
    resolver = open_resolver(environment, settings)
    ops = {*resolver.known_ops(accelerator), *available_ops(environment, accelerator)}
    lookups = look_up(resolver, accelerator, sorted(op for op in ops if kind_of(op).is_optional))
    if hits := [lookup.op for lookup in lookups if lookup.artifact]:
        more = f" and {len(hits) - _NAMES_SHOWN} more" if len(hits) > _NAMES_SHOWN else ""
        yield Finding("extensions", Level.OK, f"this node can load {', '.join(hits[:_NAMES_SHOWN])}{more}")
    if settings.on_extension_miss == "jit" and any(map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))):
        return
    for miss in (lookup for lookup in without_other_packs(lookups) if not lookup.artifact):
        is_recorded = kind_of(miss.op).is_recorded(miss.op)
        command = "dsprebuild build --record -- COMMAND" if is_recorded else f"dsprebuild build --ops {miss.op}"
        text = f"no {miss.op} fits, and a job here cannot compile it: {miss.reason}"
        yield Finding("extensions", Level.WARNING, text, f"If jobs use it, run `{command}`.")


def check_packages(environment: Environment, settings: Settings) -> Iterator[Finding]:
    """Check the packages that were installed from a cache. An installer does not notice that torch has changed."""
    for lookup in look_up_installed([open_resolver(environment, settings)]):
        if lookup.miss:
            yield Finding("packages", Level.PROBLEM, f"{name_of(lookup.op)}: {lookup.reason}", lookup.miss.fix)
        else:
            yield Finding("packages", Level.OK, f"{name_of(lookup.op)} fits this torch and this node")


def check_libstdcxx(environment: Environment) -> Iterator[Finding]:
    if environment.machine != HOST:
        return  # This host's libraries say nothing about the nodes of another type of machine.
    libraries = Node(environment).libraries
    if library := libraries.find("libstdc++.so.6"):
        versions = (f"{family}_{dotted(libraries.symbol_version(family))}" for family in ("GLIBCXX", "GLIBC"))
        yield Finding("libstdc++", Level.OK, f"{library}, with {' and '.join(versions)}")
    else:
        yield Finding("libstdc++", Level.PROBLEM, "none was found, and torch needs it", "Install libstdc++6.")


def check_toolchain(environment: Environment, settings: Settings, accelerator: str) -> Iterator[Finding]:
    """Check whether this host could build. A node needs that only if it builds on a miss."""
    must_build = settings.on_miss == "build"
    try:
        with needing_extra("build", "Building"):
            from ...builder.toolchain import ToolchainChooser
            from ...builder.toolchain.conda import Conda
    except DsprebuildError:
        if must_build:
            raise
        return
    if must_build and settings.signing_key:
        read_signing_key(settings.signing_key)
    elif must_build and settings.trusted_keys:
        text = "on_miss = build cannot sign what it builds, and unsigned ops are refused"
        yield Finding("building", Level.PROBLEM, text, "Set signing_key, or on_miss = error.")
    node = Node(environment)
    request = BuildRequest(targets=(Target(node.cpu_level, node.gpus),), accelerator=accelerator)
    try:
        chooser = ToolchainChooser(environment, request, Conda(settings))
        tools = chooser.forecast(with_toolkit=has_gpus(accelerator))
        yield Finding("building", Level.OK, f"this host could build with {tools}")
    except BuildError as error:
        level = Level.PROBLEM if must_build else Level.WARNING
        yield Finding("building", level, "this host could not build GPU ops", str(error))
