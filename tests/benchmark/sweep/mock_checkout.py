"""A copy of the scripts, with a mock in place of Python, pip, agg and nvidia-smi."""

import os
import shutil

from tests.commands import ROOT, run

PYTHON = r"""#!/bin/bash
while [[ $1 == -[IP] ]]; do shift; done
venv=$(dirname "$0")/..
case "$1 $2" in
"--version ") echo "Python ${MOCK_VERSION:-3.11.0}" ;;
"-c "*version_info*) [[ -z $MOCK_VERSION ]] ;;
"-c "*print*cuda*) echo "$MOCK_CUDA" ;;
"-c "*cuda*) [[ -e $venv/cuda-torch ]] ;;
"-m venv")
    echo venv >>"$MOCK_LOG"
    rm -rf "${@: -1}" && mkdir -p "${@: -1}/bin" && cp "$0" "${@: -1}/bin/python" ;;
"-m pip")
    [[ $3 == install ]] || exit 0
    echo "pip ${*:4}" >>"$MOCK_LOG"
    [[ $MOCK_PIP != killed ]] || kill -KILL $$
    [[ $MOCK_PIP != offline ]] || exit 1
    [[ $* != *torch===* ]] || touch "$venv/cuda-torch" ;;
"-m pytest") (IFS='|' && echo "${*:2}|in $PWD") >>"$MOCK_LOG" && exit "${MOCK_STATUS:-0}" ;;
"-m agg")
    if [[ $3 == list ]]; then echo "{\"devices\": [{\"arch\": \"$MOCK_ARCH\"}]}" && exit; fi
    (IFS='|' && echo "${*:3}") >>"$MOCK_LOG"
    [[ $3 == sweep ]] || exit 0
    while (($#)) && [[ $1 != --out ]]; do shift; done
    if (($#)); then mkdir -p "$(dirname "$2")" && touch "$2"; fi
    exit "${MOCK_STATUS:-0}" ;;
*) exit 99 ;;
esac
"""
NVIDIA_SMI = '#!/bin/sh\n[ -n "$MOCK_GPU" ] && echo "GPU 0: $MOCK_GPU"\n'


class MockCheckout:
    def __init__(self, folder):
        self.folder, self.root = folder, folder / "my checkout"
        shutil.copytree(ROOT / "scripts", self.root / "scripts")
        shutil.copy(ROOT / "pyproject.toml", self.root)
        (folder / "bin").mkdir()
        for name, text in (("python", PYTHON), ("nvidia-smi", NVIDIA_SMI)):
            (folder / "bin" / name).write_text(text)
            (folder / "bin" / name).chmod(0o755)

    def call(self, script, *arguments, status=0, **variables):
        """Runs it from outside the checkout, and returns the mock's calls."""
        log, mocks = self.folder / "log", self.folder / "bin"
        log.write_text("")
        variables |= {
            "PYTHON": str(mocks / "python"),
            "PATH": f"{mocks}:{os.environ['PATH']}",
            "MOCK_LOG": str(log),
        }
        done = run([self.root / "scripts" / script, *arguments], self.folder, **variables)
        self.said = done.stderr
        assert done.returncode == status, done.stderr
        return log.read_text().splitlines()

    def install(self, *arguments, **variables):
        return self.call("run.sh", "--install-only", *arguments, **variables)
