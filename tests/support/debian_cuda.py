"""Debian's nvcc 11.8 as its users have it, spread over /usr, without installing it on this machine."""

import lab

_SOURCES = "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] {mirror} bookworm main non-free\n"
_PACKAGES = ("nvidia-cuda-toolkit", "nvidia-cuda-dev", "libcub-dev", "libthrust-dev", "libcu++-dev", "libnvvm4")
_PACKAGES += ("libcudart11.0", "libcurand10")


def debian_cuda():
    """The folder that the packages are unpacked in."""
    return lab.once(lab.ROOT / "debian-cuda-11.8", _unpack)


def with_debian_nvcc():
    """The start of a command that sees the toolkit laid over /usr."""
    root = debian_cuda()
    mount = f'mount -t overlay overlay -o lowerdir={root}/usr:/usr /usr && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", mount, "-"]


def _unpack(root):
    (root / "lists/partial").mkdir(parents=True)
    listed = lab.run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Codename: bookworm", capture_output=True)
    (root / "sources.list").write_text(_SOURCES.format(mirror=listed.stdout.split()[0].decode()))
    places = {
        "Etc::sourcelist": root / "sources.list",
        "Etc::sourceparts": "-",
        "State::lists": root / "lists",
        "Cache": root,
    }
    apt = ["apt-get", "-qq", *(f"-oDir::{name}={place}" for name, place in places.items())]
    lab.run(*apt, "update")
    lab.run(*apt, "download", *_PACKAGES, cwd=root)
    for package in root.glob("*.deb"):
        lab.run("sh", "-c", 'dpkg --fsys-tarfile "$1" | tar x --exclude="*_static*.a"', "-", package, cwd=root)
        package.unlink()
    profile = root / "usr/lib/nvidia-cuda-toolkit/bin/nvcc.profile"
    profile.unlink()
    (root / "etc/nvcc.profile").rename(profile)
