#!/usr/bin/env bash
# Installs this checkout on every host of a Cloud TPU pod, and starts one job there. The same command resumes it.
# Usage: [DRY_RUN=1] launch/tpu_pod.sh TPU_NAME ZONE [train or compare, and its flags]
# Give gs:// paths for data.root and --workdir. uv installs Python 3.14 on the hosts, or the version in PYTHON.
set -euo pipefail

if (($# < 3)); then
  sed -n '2,4s/^# //p' "$0" >&2
  exit 2
fi
tpu=$1 zone=$2
shift 2

run_command() {
  if [[ -n ${DRY_RUN:-} ]]; then echo "${*@Q}"; else "$@"; fi
}

wheels=$(mktemp -d)
trap 'rm -rf "$wheels"' EXIT
run_command python -m pip wheel --no-deps --wheel-dir "$wheels/jboxseg-wheel" "$(dirname "$0")/.."
host_flags=(--zone="$zone" --worker=all)
run_command gcloud compute tpus tpu-vm ssh "$tpu" "${host_flags[@]}" --command="rm -rf jboxseg-wheel"
run_command gcloud compute tpus tpu-vm scp --recurse "$wheels/jboxseg-wheel" "$tpu:" "${host_flags[@]}"
python=${PYTHON:-3.14}
# The system's Python is too old for jboxseg, and only runs uv.
create_environment="python3 -m pip install --user uv &&
  python3 -m uv venv --seed --allow-existing --python ${python@Q} jboxseg-env"
# shellcheck disable=SC2016 # The hosts expand these.
install='wheel=$(echo jboxseg-wheel/*.whl) && jboxseg-env/bin/pip install "$wheel[tpu,gcs]" &&
  jboxseg-env/bin/pip install --force-reinstall --no-deps "$wheel"'
run_command gcloud compute tpus tpu-vm ssh "$tpu" "${host_flags[@]}" --command="$create_environment && $install"
run_command gcloud compute tpus tpu-vm ssh "$tpu" "${host_flags[@]}" --command="JBOXSEG_COORDINATOR=auto jboxseg-env/bin/jboxseg ${*@Q}"
