#!/usr/bin/env bash
# Runs the cells of a `compare` grid in parallel on one machine, one GPU each, then writes the table.
# Usage: [DRY_RUN=1] launch/compare_on_gpus.sh GPUS CELLS [flags of compare]
set -euo pipefail

if (($# < 3)); then
  sed -n '2,3s/^# //p' "$0" >&2
  exit 2
fi
gpu_count=$1 cell_count=$2
shift 2

run_command() {
  if [[ -n ${DRY_RUN:-} ]]; then echo "${*@Q}"; else "$@"; fi
}

workers=()
for ((gpu = 0; gpu < gpu_count; gpu++)); do
  for ((cell = gpu; cell < cell_count; cell += gpu_count)); do
    run_command env CUDA_VISIBLE_DEVICES=$gpu python -m jboxseg.main compare "$@" --cell "$cell"
  done &
  workers+=($!)
done

failed=0
for worker in "${workers[@]}"; do
  wait "$worker" || failed=1
done
((failed == 0))
run_command env CUDA_VISIBLE_DEVICES=0 python -m jboxseg.main compare "$@"
