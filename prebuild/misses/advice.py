"""A miss in words: why nothing fits, and the command that fixes that."""

from __future__ import annotations

import shlex
from collections.abc import Iterable
from typing import NamedTuple

from ..errors import MissError, UntrustedError
from ..model.ops import OpChoice
from ..model.request import BuildRequest


class Advice(NamedTuple):
    op: str
    node: str  # its packages and its hardware, in words
    cache: str
    reason: str
    lead: str  # the whole fix or, if a build cures the miss, the words that lead to the command
    request: BuildRequest  # a build for just this node
    is_first: bool = False  # The cache has no op for this stack, so a job would miss the other default ops next.
    is_curable: bool = True
    is_untrusted: bool = False  # a build fits, but no trusted key has signed it
    revoke_first: str = ""  # the id of a revoked build that the cache still counts as built
    program: str = "dsprebuild"  # how to start dsprebuild on that node
    upstream: str = ""  # the further caches that were asked
    postscript: str = ""  # such as how a job can go on without the op
    command: str = ""  # A job's user runs this in place of the build.

    @property
    def fix(self) -> str:
        if not self.is_curable:
            return self.lead
        command = self.command or self.request.command(self.cache, self.program)
        if self.revoke_first:
            command = f"{self.program} revoke {self.revoke_first} --cache {shlex.quote(self.cache)} && {command}"
        return f"{self.lead}:\n  {command}"

    def error(self) -> MissError | UntrustedError:
        """Return the exception that a job gets. Every rank of the job gets the same words."""
        if self.is_untrusted:
            return UntrustedError(f"{self.reason}.", fix=self.fix)
        also = self.upstream and f", and upstream {self.upstream}"
        facts = f"  node:  {self.node}\n  cache: {self.cache}{also}\n  why:   {self.reason}"
        cause = f"No prebuilt {self.op} fits this node.\n{facts}"
        error = MissError("\n".join(filter(None, [cause, self.fix, self.postscript])))
        error.cause, error.fix = cause, self.fix
        return error


def merged_fixes(misses: Iterable[Advice]) -> list[str]:
    """Return the fixes, with one command for all the ops that the same command can build."""
    groups: dict[Advice, list[str]] = {}
    for miss in misses:
        # A request that names no op stands for the default set, which another op's name must not replace.
        placeholder = OpChoice.of("op") if miss.request.ops.names else OpChoice()
        shared = miss._replace(
            op="", is_first=False, node="", reason="", request=miss.request._replace(ops=placeholder)
        )
        groups.setdefault(shared, []).extend(miss.request.ops.names)
    merged = (miss._replace(request=miss.request._replace(ops=OpChoice.of(*ops))) for miss, ops in groups.items())
    return list(dict.fromkeys(miss.fix for miss in merged))
