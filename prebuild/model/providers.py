"""The table of providers. It holds all that can be said of one where its package is not installed, as on a server."""

from __future__ import annotations

from ..lazy import NamedTuple


class ProviderKind(NamedTuple):
    name: str  # in stored keys, and of its folder in `providers/`
    title: str  # in messages
    imported_as: str = ""  # the package that an environment must have
    op_prefix: str = ""  # Its ops' names start so.
    recorded_prefix: str | None = None  # Only a job's call shows the sources of the ops whose names start so.
    miss_setting: str = "on_extension_miss"  # the setting that rules its misses
    version_at: tuple[str, str] | None = None  # the file of its package that states its release, and the name there
    accelerator_variable: str = ""  # If its ops differ by accelerator, a user chooses with this.
    needs_exact_arch: bool = False  # Its GPU code serves only the arch that it was made on.
    cuda_ops: tuple[str, ...] = ()  # what a site's pins add to any release's ops on CUDA
    is_whole: bool = False  # Its wheels are whole packages, which an installer installs and no hook loads.

    @property
    def is_optional(self) -> bool:
        """Whether a job compiles an op that it misses, unless it is told otherwise."""
        return self.miss_setting != "on_miss"

    def is_recorded(self, op: str) -> bool:
        return self.recorded_prefix is not None and op.startswith(self.recorded_prefix)

    def describe(self, version: str) -> str:
        return f"{self.title} {version}" if self.version_at else self.title


PROVIDERS = {
    kind.name: kind
    for kind in (
        ProviderKind(
            "deepspeed",
            "DeepSpeed",
            imported_as="deepspeed",
            miss_setting="on_miss",
            version_at=("git_version_info_installed.py", "version"),
            accelerator_variable="DS_ACCELERATOR",
        ),
        ProviderKind(
            "triton",
            "Triton",
            imported_as="triton",
            op_prefix="triton_",
            recorded_prefix="triton_launcher_",
            version_at=("__init__.py", "__version__"),
            cuda_ops=("triton_helper",),
        ),
        ProviderKind(
            "kernels",
            "Triton",
            imported_as="triton",
            op_prefix="kernels_",
            recorded_prefix="",
            version_at=("__init__.py", "__version__"),
            needs_exact_arch=True,
        ),
        ProviderKind("extension", "Extensions", imported_as="torch", op_prefix="extension_", recorded_prefix=""),
        ProviderKind("package", "Packages", op_prefix="package_", is_whole=True),
    )
}


def kind_of(op: str) -> ProviderKind:
    """Return the provider of an op: the one with the longest prefix that its name starts with."""
    return max((each for each in PROVIDERS.values() if op.startswith(each.op_prefix)), key=lambda each: each.op_prefix)


def kind_named(name: str) -> ProviderKind:
    """Return the provider that a record or a report names. Nothing can build the ops of an unknown one."""
    return PROVIDERS.get(name) or ProviderKind(name, name, recorded_prefix="")
