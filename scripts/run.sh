#!/usr/bin/env bash
# Install if need be, run a sweep and plot it, in a new folder under runs/.
#   --install-only   stop after the install
#   --gpu            install for a GPU although none is visible, as on a login node
# Other arguments go to `agg sweep`. With --out, the plots go beside that file.
# With no settings, a Hopper GPU also runs each shape with the split of the SMs.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/.." && pwd -P)
agg=("$root/.venv/bin/python" -P -m agg)

gpu='' install_only='' prints_only='' has_settings='' out='' previous='' arguments=()
for argument in "$@"; do
    case $argument in
    --gpu) gpu=--gpu && continue ;;
    --install-only) install_only=1 && continue ;;
    --dry-run | --help | -h) prints_only=1 ;;
    --out=*) out=${argument#--out=} ;;
    --out | --force | --resume) ;;
    *) [[ $previous == --out ]] || has_settings=1 ;;
    esac
    [[ $previous != --out ]] || out=$argument
    previous=$argument
    arguments+=("$argument")
done

"$root/scripts/install.sh" $gpu
[[ -z $install_only ]] || exit 0
if [[ -z $has_settings && $("${agg[@]}" list devices --json 2>/dev/null) == *'"sm_90"'* ]]; then
    arguments=(--option "mechanism=auto,sms" ${arguments[@]+"${arguments[@]}"})
fi
[[ -z $prints_only ]] || exec "${agg[@]}" sweep "${arguments[@]}"

if [[ -z $out ]]; then
    out=$root/runs/$(date +%Y%m%d-%H%M%S)-$$/run.json
    arguments=(--out "$out" ${arguments[@]+"${arguments[@]}"})
fi

# In the background, because bash runs no trap while it waits for a command in the foreground.
"${agg[@]}" sweep "${arguments[@]}" <&0 &
sweep=$!
stop() {
    kill "$sweep" 2>/dev/null || true
    wait "$sweep" || true
    exit "$1"
}
trap 'stop 130' INT
trap 'stop 143' TERM
status=0
wait "$sweep" || status=$?
trap - INT TERM

# With status 1, the rows that passed are still worth drawing.
if ((status <= 1)) && [[ -f $out ]]; then
    "${agg[@]}" plot --out "$(dirname -- "$out")" -- "$out" || status=1
fi
exit "$status"
