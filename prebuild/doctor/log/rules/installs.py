"""Lines that tell what pip or uv was installing, and from where."""

from ..rule import sign

INSTALLS = (
    sign(
        "install-failed",
        (
            "subprocess-exited-with-error",
            "metadata-generation-failed",
            "legacy-install-failure",
            "Failed building wheel for",
            "The build backend returned an error",
            "Failed to build `{package}{pin_or_address}",
            "Failed to download and build",
        ),
    ),
    sign(
        "installing-package",
        (
            "/pip-install-{word}/{package}_{hash}/setup.py",
            "Building wheel for {package} ({build_file}) ... error",
            "Building wheel for {package} ({build_file}) did not run successfully",
            "Building wheel for {package} ({build_file}): finished with status 'error'",
            "Building editable for {package} ({build_file}) did not run successfully",
            "Running setup.py install for {package} did not run successfully",
            "Failed to build `{package}{pin_or_address}",
            "Failed to download and build `{package}{pin_or_address}",
        ),
    ),
    sign(
        "package-fetched",
        (
            "Collecting {package}=={package_version}",
            "Downloading {package}-{package_version}.tar.gz",
            "Using cached {package}-{package_version}.tar.gz",
            "build `{package}=={package_version}`",
        ),
    ),
    sign(
        "installing-deepspeed",
        (
            "/deepspeed_{word}/setup.py",
            "/DeepSpeed/setup.py",
            "Failed building wheel for deepspeed",
            "-DTORCH_EXTENSION_NAME={installed_op}",
        ),
    ),
    sign(
        "deepspeed-by-address",
        (
            "build `deepspeed @",
            "Collecting deepspeed@",
            "Cloning {gap}/DeepSpeed",
            "Obtaining file://{path}/DeepSpeed",
            "Processing /{path}/DeepSpeed",
        ),
    ),
    sign("editable-install", ("Obtaining file://", "Obtaining deepspeed from", "build_editable", "setup.py develop")),
    sign("installer-is-uv", ("build `deepspeed{pin_or_address}",)),
    sign("setup-frame", ("/setup.py{line_in} <module>",)),
    sign(
        "setup-code",
        (
            "setup.py{line_in} <module>",
            "setuptools/build_meta.py",
            "cpp_extension.py{line_in} build_extensions",
            "cpp_extension.py{line_in} CUDAExtension",
        ),
    ),
    # DeepSpeed loads an op that DS_BUILD_* compiled into it, and never asks the hook.
    sign(
        "compiled-in",
        (
            "/deepspeed/ops/{path}.cpython-{abi}.so{colon_or_bracket}",
            "version mismatch! DeepSpeed ops were compiled",
            "module 'deepspeed.ops.{dotted}_op' has no attribute",
        ),
    ),
)
