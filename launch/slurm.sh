#!/usr/bin/env bash
# One job under Slurm, from the Python environment that is active when you submit it.
#   A task for each node:  sbatch --nodes=4 --gpus-per-node=8 --cpus-per-task=64 launch/slurm.sh train FLAGS
#   A task for each GPU:   sbatch --nodes=4 --gpus-per-node=8 --ntasks-per-node=8 launch/slurm.sh train FLAGS
#   A grid, cell by cell:  sbatch --array=0-26 --gpus=1 launch/slurm.sh compare FLAGS
#   To see the commands:   DRY_RUN=1 launch/slurm.sh train FLAGS
# A task has 8 CPUs by default. On preemption, or 90 seconds before its time limit, the run saves and is requeued.
#SBATCH --job-name=jboxseg
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --signal=TERM@90
#SBATCH --open-mode=append
set -euo pipefail

if (($# == 0)) || [[ -z ${SLURM_JOB_ID:-}${DRY_RUN:-} ]]; then
  sed -n '2,7s/^# //p' "$0" >&2
  exit 2
fi
[[ -z ${SLURM_ARRAY_TASK_ID:-} ]] || set -- "$@" --cell "$SLURM_ARRAY_TASK_ID"

nodes=${SLURM_JOB_NUM_NODES:-1}
tasks=${SLURM_NTASKS:-$nodes}
variables=()
if ((tasks > 1)); then
  host=127.0.0.1
  ((nodes == 1)) || host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
  variables=("JBOXSEG_COORDINATOR=$host:$((20000 + ${SLURM_JOB_ID:-0} % 10000))" "JBOXSEG_PROCESSES=$tasks")
fi
# shellcheck disable=SC2016 # Each task expands these itself.
{
  task='JBOXSEG_PROCESS=$SLURM_PROCID exec python -m jboxseg.main "$@"'
  ((tasks == nodes)) || task='JAX_LOCAL_DEVICE_IDS=$SLURM_LOCALID '$task
}
command=(srun --ntasks="$tasks" ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} env "${variables[@]}" bash -c "$task" jboxseg "$@")
if [[ -n ${DRY_RUN:-} ]]; then
  echo "${command[*]@Q}"
  exit 0
fi

# Slurm signals this shell only when it cancels or pre-empts the job, and then it decides what happens next.
is_terminated_by_slurm=0
trap 'is_terminated_by_slurm=1' TERM
status=0
"${command[@]}" || status=$?
if (((status == 130 || status == 143) && !is_terminated_by_slurm)); then
  scontrol requeue "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
