"""Most tests run on a newer Python, so this asks a mypy that knows 3.8 for library calls which that lacks."""

import re

import lab
from support.processes import run


def test_the_package_uses_nothing_newer(own_wheel, tmp_path):
    lab.uv("venv", "--python", lab.interpreter("3.8"), tmp_path / "env")
    python = lab.install(tmp_path / "env", f"{own_wheel}[build,s3,slurm]", "mypy") / "bin/python"
    options = [
        "--config-file=",
        "--cache-dir",
        tmp_path,
        "--ignore-missing-imports",
        "--follow-imports=silent",
        "-p",
        "dsprebuild",
    ]
    report = run(python, "-m", "mypy", *options, variables={"MYPYPATH": lab.CHECKOUT / ".src"}, status=None).stdout
    assert re.search(r"checked \d{3} source files", report)
    too_new = r"has no attribute.*\[attr-defined|Unexpected keyword|No overload variant|Unsupported.* \||\[syntax"
    assert [line for line in report.splitlines() if re.search(too_new, line)] == []

    files = [file.relative_to(lab.CHECKOUT / "prebuild") for file in lab.CHECKOUT.glob("prebuild/**/*.py")]
    modules = [".".join(file.with_suffix("").parts) for file in files if file.parent.name != "scripts"]
    run(python, "-c", "; ".join(f"import dsprebuild.{name}" for name in modules if name != "__main__"), cwd=tmp_path)
