#!/usr/bin/env bash
# Install if need be, and run the tests in parallel.
#   --fast           leave out the tests that are marked slow
#   --install-only   stop after the install
#   --gpu            install for a GPU although none is visible, as on a login node
# Other arguments go to pytest, with paths from the checkout's root. -n 0 runs them in one process.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd -P)

gpu='' install_only='' arguments=()
for argument in "$@"; do
    case $argument in
    --gpu) gpu=--gpu ;;
    --fast) arguments+=(-m 'not slow') ;;
    --install-only) install_only=1 ;;
    *) arguments+=("$argument") ;;
    esac
done

"$root/scripts/install.sh" $gpu
[[ -z $install_only ]] || exit 0
cd "$root"
exec .venv/bin/python -m pytest -n auto --dist loadgroup ${arguments[@]+"${arguments[@]}"}
