#!/bin/sh
# Installs Harbor into a virtual environment of its own, the directory $1. It needs Python 3.12, and a
# version of rich that opensandbox-cli refuses.
set -eu

rm -rf "$1"
for python in python3 python3.14 python3.13 python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3 ''; do
    if [ -z "$python" ]; then
        command -v micromamba >/dev/null || { echo "HARBOR NEEDS Python 3.12 or later, or micromamba" >&2 && exit 1; }
        micromamba create --quiet --yes --prefix "$(realpath -m "$1")" --channel conda-forge python=3.13 pip
    elif "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; then
        "$python" -m venv "$1"
        break
    fi
done
# Most of its dependencies are never imported, so compiling them would be wasted.
"$1/bin/python" -m pip install --quiet --no-compile -r "$(dirname "$0")/../tests/sdk/lifecycle/harbor-requirements.txt"
