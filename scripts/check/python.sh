#!/bin/sh
# python.sh WHEEL: checks that the README's Python program works away from the checkout after one
# `pip install`, both of the wheel and of a git URL of the last commit.
set -eu

wheel=$(realpath "${1:?usage: python.sh WHEEL}")
cd "$(dirname "$0")/../.."
# shellcheck source=scripts/check/common.sh
. scripts/check/common.sh

# shellcheck disable=SC2016 # These are Markdown's backticks.
sed -n '/^import execd$/,/^```/p' README.md | sed '/^```/,$d' >"$scratch/program.py"

make_repository() (
    rm -rf "$scratch/repo"
    mkdir "$scratch/repo"
    cd "$scratch/repo"
    printf '[project]\nname = "answer"\nversion = "1"\n[tool.setuptools]\npy-modules = ["answer"]\n' >pyproject.toml
    printf '.venv\n__pycache__\n*.egg-info\n' >.gitignore
    echo 'ANSWER = 0' >answer.py
    printf 'import answer\ndef test_it(): assert answer.ANSWER == 42\n' >test_answer.py
    printf '#!/bin/sh\necho "ANSWER = 42" >answer.py\n' >try-a-fix
    chmod +x try-a-fix
    git init -q
    git add -A
    git -c user.name=check -c user.email=check@example.org commit -qm Start
)

# check TITLE REQUIREMENT
check() {
    make_repository
    python3 -m venv --clear "$scratch/venv"
    (cd "$scratch" && venv/bin/pip install --quiet "$2" && venv/bin/python program.py >output)
    grep -qx '+ANSWER = 42' "$scratch/output"
    [ "$(git -C "$scratch/repo" status --short --ignored)" = " M answer.py" ]
    "$scratch/venv/bin/execctl" --version >/dev/null
    echo "ok: $1"
}

check "the wheel" "$wheel"
check "pip install from git" "git+file://$checkout@$(git rev-parse HEAD)"
