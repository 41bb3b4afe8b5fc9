#!/usr/bin/env bash
# Run the tests that need a GPU, and the kernel's tests on the GPU instead of in the interpreter.
# Arguments go to pytest. AGG_PYTHON names a Python that has agg's requirements, in place of .venv.
# They run in one process, unless the arguments hold -n N --dist loadgroup.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd -P)
cd "$root"
if [[ $(nvidia-smi -L 2>/dev/null) != GPU* ]]; then
    echo "agg: nvidia-smi shows no GPU. Use scripts/test.sh, which needs none." >&2
    exit 2
fi
[[ -n ${AGG_PYTHON:-} ]] || scripts/install.sh
TRITON_INTERPRET=0 exec "${AGG_PYTHON:-.venv/bin/python}" -m pytest \
    tests/kernels tests/ops tests/benchmark/measure/test_tracing.py tests/gpu tests/stress tests/api \
    --ignore-glob '*/test_compiled.py' "$@"
