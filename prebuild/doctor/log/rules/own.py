"""dsprebuild's own errors. Their first lines hold the cause and the next step, and a miss's later lines its facts."""

from ..rule import Role, Rule


def _error(name: str, exception: str, summary: str) -> Rule:
    """Return the rule for one of our exception classes, as a traceback shows it."""
    return Rule(Role.OWN, f"dsprebuild-{name}", (f"dsprebuild.errors.{exception}:",), summary, prebuilding_helps=False)


OWN_ERRORS = (
    Rule(
        Role.OWN,
        "dsprebuild-miss",
        ("No prebuilt {any_op} fits this node.", "No prebuilt {any_op} fits this node ("),
        summary="The job found no prebuilt {op} that fits its node.",
        fix="Set DSPREBUILD_ON_MISS=jit to let DeepSpeed compile it, on a node that has a toolchain.",
        hides=("dsprebuild-other-miss",),
    ),
    Rule(
        Role.OWN,
        "dsprebuild-extension-miss",
        ("No prebuilt extension_{word} fits this node", "No prebuilt triton_launcher_{word} fits this node"),
        summary="The job found no build of an extension, with these sources and flags, that fits its node.",
        fix="With DSPREBUILD_ON_EXTENSION_MISS=jit, the job compiles it on a node that has a toolchain.",
        hides=("dsprebuild-miss", "dsprebuild-other-miss"),
    ),
    _error("usage", "UsageError", "A flag or a setting of dsprebuild is wrong."),
    _error("unreachable", "UnreachableError", "The cache did not answer."),
    _error("forbidden", "ForbiddenError", "The cache or the node's store refused access."),
    _error("corrupt", "CorruptError", "A file in the cache or the node's store is damaged."),
    _error("untrusted", "UntrustedError", "An op lacks a valid signature by a trusted key."),
    _error("newer-format", "NewerFormatError", "A later release of dsprebuild wrote the cache."),
    _error("disk", "DiskError", "dsprebuild could not read or write a local file."),
    _error("build", "BuildError", "dsprebuild could not build an op."),
    _error("error", "DsprebuildError", "dsprebuild stopped the job."),
    _error("other-miss", "MissError", "The cache lacks something that the node needs."),
)
