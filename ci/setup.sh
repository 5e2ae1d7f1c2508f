# Sourced by the scripts beside it. Makes a development environment outside the checkout and puts it on the PATH.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export DSPREBUILD_LAB=${DSPREBUILD_LAB:-/var/tmp/dsprebuild-ci}
venv=$DSPREBUILD_LAB/dev-$(pwd | cksum | cut -d' ' -f1)

if [ ! -x "$venv/bin/uv" ]; then
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet uv
fi
UV_SYSTEM_CERTS=1 "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --editable '.[all]' --group dev
export PATH=$venv/bin:$PATH

# Installs the Debian or Ubuntu packages that are missing, with sudo unless run as root.
need_packages() {
    local package missing=() sudo=()
    for package in "$@"; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}
