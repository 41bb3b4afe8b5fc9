#!/usr/bin/env bash
# Make .venv ready. When it already is, this is silent and needs no network.
#   --gpu   install for a GPU although none is visible, as on a login node
# PYTHON names the interpreter for a new .venv.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd -P)
venv=$root/.venv
python=$venv/bin/python
installed=$venv/agg-installed
under_way=$venv/agg-installing
torch_version=2.13.0

fail() {
    echo "agg: $1" >&2
    exit "${2:-1}"
}

is_new_enough() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null
}

find_python() {
    local candidates=(python3 python3.14 python3.13 python3.12 python3.11) candidate found
    [[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        if is_new_enough "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    found=$("${candidates[0]}" --version 2>&1) || found="not found"
    fail "Python 3.11 or newer is needed, and ${candidates[0]} is $found. Install one, or name it with PYTHON=PATH."
}

make_venv() {
    local base
    base=$(find_python)
    "$base" -m venv --clear "$venv" >&2 ||
        fail "$base could not make $venv. On Debian and Ubuntu, install python3-venv."
}

pip_install() {
    "$python" -I -m pip install "$@" >&2
}

has_cuda_torch() {
    "$python" -I -c 'import sys, torch; sys.exit(not torch.version.cuda)' 2>/dev/null
}

install_cpu() {
    # First and pinned, so that pip takes a CPU build of this release wherever it is offered one.
    pip_install "torch==$torch_version" && pip_install -e '.[dev]'
}

install_gpu() {
    local torch=() extra=gpu
    # Unlike ==, === is not satisfied by a +cpu build.
    has_cuda_torch || torch=("torch===$torch_version")
    [[ $("$python" -I -c 'import torch; print(torch.version.cuda)' 2>/dev/null) != 12.* ]] || extra=gpu-cu12
    pip_install ${torch[@]+"${torch[@]}"} -e ".[dev,$extra]" || return
    has_cuda_torch || fail "The torch in $venv has no CUDA. Check which package index pip uses."
}

kind=cpu
for argument in "$@"; do
    [[ $argument == --gpu ]] || fail "install.sh does not know $argument. Its only flag is --gpu." 2
    kind=gpu
done

# Scripts started together install once. A file system without locks goes without.
exec 9<"$root/pyproject.toml"
flock 9 2>/dev/null || true

# A GPU install serves a machine without one, so a login node never undoes it.
if grep -qs '^gpu ' "$installed" || [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then
    kind=gpu
fi
# With the folder, because the install points into it.
wanted="$kind $(cat "$root/pyproject.toml" "$root/scripts/install.sh" | cksum) $root"
if [[ ! -e $under_way && -x $python && -f $installed && $(<"$installed") == "$wanted" ]]; then
    exit 0
fi

echo "agg: installing into $venv ($kind)" >&2
# An interrupted pip can leave half a package that it later takes for a whole one.
if [[ -e $under_way ]] || ! is_new_enough "$python" || ! "$python" -I -m pip --version &>/dev/null; then
    make_venv
fi
cd "$root"
trap 'exit 130' INT
touch "$under_way"
status=0
"install_$kind" || status=$?
((status != 0)) || echo "$wanted" >"$installed"
((status > 128)) || rm "$under_way"
((status == 0)) || fail "The install failed; pip says why above. It needs the network: run it again with one."
