"""A package index in a folder, with wheels that a test makes."""

import os
import zipfile


def use_index(folder, monkeypatch):
    """Make it the only index that pip and uv know. It starts with an empty setuptools."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    variables = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": folder.as_uri(),
        "UV_NO_CONFIG": "1",
        "UV_OFFLINE": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    add_wheel(folder, "setuptools", "69", {})
    return folder


def add_wheel(index, name, version, files, requires=()):
    info, page = f"{name}-{version}.dist-info", index / name
    required = "".join(f"Requires-Dist: {each}\n" for each in requires)
    metadata = {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{required}",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = "".join(f"{path},,\n" for path in [*files, *metadata, f"{info}/RECORD"])
    page.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(page / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, data in (files | metadata | {f"{info}/RECORD": record}).items():
            wheel.writestr(path, data)
    (page / "index.html").write_text("".join(f'<a href="{file.name}">{file.name}</a>' for file in page.glob("*.whl")))
