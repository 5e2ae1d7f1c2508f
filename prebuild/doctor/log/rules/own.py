"""dsprebuild's own errors. Their messages hold the next step, so the report quotes them whole."""

from ..rule import Role, Rule

OWN_ERRORS = (
    Rule(
        "dsprebuild-miss",
        Role.OWN,
        ("No prebuilt {any_op} fits this node.", "No prebuilt {any_op} fits this node ("),
        summary="The cache holds no build of {op} that fits the node.",
        fix="Set DSPREBUILD_ON_MISS=jit to let DeepSpeed compile it, on a node that has a toolchain.",
    ),
    Rule(
        "dsprebuild-usage",
        Role.OWN,
        ("dsprebuild.errors.UsageError:",),
        summary="A flag or a setting of dsprebuild is wrong.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-unreachable",
        Role.OWN,
        ("dsprebuild.errors.UnreachableError:",),
        summary="The cache did not answer.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-forbidden",
        Role.OWN,
        ("dsprebuild.errors.ForbiddenError:",),
        summary="The cache or the node's store refused access.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-corrupt",
        Role.OWN,
        ("dsprebuild.errors.CorruptError:",),
        summary="A file in the cache or the node's store is damaged.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-untrusted",
        Role.OWN,
        ("dsprebuild.errors.UntrustedError:",),
        summary="An op lacks a valid signature by a trusted key.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-newer-format",
        Role.OWN,
        ("dsprebuild.errors.NewerFormatError:",),
        summary="A later release of dsprebuild wrote the cache.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-disk",
        Role.OWN,
        ("dsprebuild.errors.DiskError:",),
        summary="dsprebuild could not read or write a local file.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-build",
        Role.OWN,
        ("dsprebuild.errors.BuildError:",),
        summary="dsprebuild could not build an op.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-error",
        Role.OWN,
        ("dsprebuild.errors.DsprebuildError:",),
        summary="dsprebuild stopped the job.",
        prebuilding_helps=False,
    ),
    Rule(
        "dsprebuild-other-miss",
        Role.OWN,
        ("dsprebuild.errors.MissError:",),
        summary="The cache lacks something that the node needs.",
        unless=("dsprebuild-miss",),
        prebuilding_helps=False,
    ),
)
