"""Every failure that we expect. Each message names the cause and the next step."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager


class DsprebuildError(RuntimeError):
    """Every error of ours derives from this. It is a RuntimeError, as DeepSpeed's own load failures are.

    `cause` says what went wrong and `fix` what to do next. The message is the one followed by the other.
    """

    exit_status = 1

    def __init__(self, *args: object, fix: str = "") -> None:
        super().__init__(*args)
        self.cause, self.fix = str(self), fix
        if fix:
            self.args = (f"{self.cause} {fix}",)


class UsageError(DsprebuildError):
    """A flag, a setting or a file written by the user is wrong."""

    exit_status = 2


class MissError(DsprebuildError):
    """The cache answered, and holds nothing that fits this node."""


class UnreachableError(DsprebuildError):
    """The cache did not answer, or failed while answering."""


class ForbiddenError(DsprebuildError):
    """The cache or the store refused access."""


class CorruptError(DsprebuildError):
    """A stored file is not what its manifest or its format says."""


class UntrustedError(DsprebuildError):
    """An artifact lacks a valid signature by a trusted key."""


class NewerFormatError(DsprebuildError):
    """A later release of dsprebuild wrote the file."""


class DiskError(DsprebuildError):
    """A local file could not be read or written: a full disk, most often."""


class BuildError(DsprebuildError):
    """An op could not be compiled, or failed its checks."""


@contextmanager
def needing_extra(extra: str, feature: str) -> Iterator[None]:
    """Say which extra to install if an import inside the block fails."""
    try:
        yield
    except ModuleNotFoundError as error:
        from importlib.metadata import distributions

        fix = f"Install 'dsprebuild[{extra}]' from where you got dsprebuild: in a clone, `pip install '.[{extra}]'`."
        for version in (each.version for each in distributions(name="dsprebuild") if "+" in each.version):
            fix = f"Run `pip install 'dsprebuild[{extra}]=={version}'`."  # Another would take a site's settings away.
        cause = f"{feature} needs the {extra!r} extra of dsprebuild ({error.name} is missing)."
        raise DsprebuildError(cause, fix=fix) from None


@contextmanager
def only_our_errors(fix: str) -> Iterator[None]:
    """Turn an exception that we did not expect into one of ours, with the original as its `__cause__`."""
    try:
        yield
    except DsprebuildError:
        raise
    except Exception as error:
        text = re.sub(r"://[^/\s]*@", "://", str(error))[:500]  # A library's message can quote a password.
        raise DsprebuildError(f"dsprebuild failed unexpectedly ({type(error).__name__}: {text}).", fix=fix) from error
