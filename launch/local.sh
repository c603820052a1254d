#!/usr/bin/env bash
# Runs one job as several processes on this machine, each with one GPU if there are any.
# Usage: [DRY_RUN=1] launch/local.sh PROCESSES [train or compare, and its flags]
set -euo pipefail

if (($# < 2)) || [[ ! $1 =~ ^[1-9][0-9]*$ ]]; then
  sed -n '2,3s/^# //p' "$0" >&2
  exit 2
fi
process_count=$1
shift
port=$(python -c 'import socket; s = socket.socket(); s.bind(("127.0.0.1", 0)); print(s.getsockname()[1])')

workers=()
for ((i = 0; i < process_count; i++)); do
  command=(env "JBOXSEG_COORDINATOR=127.0.0.1:$port" "JBOXSEG_PROCESSES=$process_count" "JBOXSEG_PROCESS=$i"
    "JAX_LOCAL_DEVICE_IDS=$i" python -m jboxseg.main "$@")
  if [[ -n ${DRY_RUN:-} ]]; then
    echo "${command[*]@Q} &"
  else
    "${command[@]}" &
    workers+=($!)
  fi
done

# A signal to one process makes all of them save. It also interrupts `wait`, so wait until each has exited.
trap 'kill -TERM "${workers[0]}"' INT TERM
status=0
for worker in "${workers[@]}"; do
  while kill -0 "$worker" 2>/dev/null; do wait "$worker" || true; done
  wait "$worker" || status=$?
done
exit "$status"
