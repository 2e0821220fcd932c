# shellcheck shell=bash
# What the scripts in this folder share. It moves to the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Debian's own, which sees the python3-* packages.
export PYTHON=/usr/bin/python3

# Left to itself, Clang takes the C++ library of the system's GCC, which may be too old.
use_gccs_library() { echo "--gcc-install-dir=$(dirname "$(${CXX:-c++} -print-libgcc-file-name)")"; }

# quietly COMMAND...: shows the command's output only if it fails.
quietly() {
    local output
    output=$("$@" 2>&1) || { echo "$output" >&2; return 1; }
}

# configure FOLDER [OPTION]...: sets up a build folder, or gives an existing one these options.
configure() {
    if [[ -f $1/build.ninja ]]; then set -- "$@" --reconfigure; fi
    quietly meson setup "$@"
}

# stage TITLE COMMAND...: runs the command, and prints how long it took.
stage() {
    local start=$SECONDS
    echo "== $1"
    "${@:2}"
    echo "== $1: $((SECONDS - start)) s"
}
