"""Every failure that we expect. Each message names the cause and the next step."""


class DsprebuildError(RuntimeError):
    """The base class. A RuntimeError, as DeepSpeed's own load failures are."""

    exit_status = 1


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
