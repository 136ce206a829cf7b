#!/usr/bin/env bash
# Trains on NVIDIA or AMD nodes, saves before the time limit, and requeues itself until the run has finished.
#
#   sbatch --nodes=2 train.sbatch torch|jax|torchrun RUN_DIR [the trainer's flags]
#
# Submit from an environment in which `python` has Twinring. Ask for one task for each GPU, whatever the launcher.
# In an array, %a in RUN_DIR stands for the task's number.
#
#SBATCH --job-name=twinring
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

if [[ $# -lt 2 || ! $1 =~ ^(torch|jax|torchrun)$ || $2 == -* ]]; then
  echo "usage: sbatch train.sbatch torch|jax|torchrun RUN_DIR [--config NAME] [--section.key=VALUE ...]" >&2
  exit 2
fi
launcher=$1 run=$2
shift 2
for flag; do
  if [[ $flag =~ ^--run\.dir(=|$) ]]; then # this script would watch one folder while the run wrote another
    echo "error: the run folder is given twice, as $run and by --run.dir; drop that flag" >&2
    exit 2
  fi
done
id=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
  id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # one task's SLURM_JOB_ID is the whole array's
  run=${run//%a/$SLURM_ARRAY_TASK_ID}
fi
max_restarts=${MAX_RESTARTS:-3} # after faults; a time limit is none
cpus=${SLURM_CPUS_PER_TASK:-1}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$cpus}

# Site settings, such as NCCL_SOCKET_IFNAME and NCCL_IB_HCA, go here. RCCL reads NCCL's variables.
export NCCL_DEBUG=${NCCL_DEBUG:-WARN}
if [[ -e /dev/kfd && -n ${ROCR_VISIBLE_DEVICES:-} ]]; then
  # AMD: Slurm may set all three, and the last two would then choose among the GPUs that the first has left.
  unset_on_amd=(env -u CUDA_VISIBLE_DEVICES -u HIP_VISIBLE_DEVICES)
fi

# Slurm must not end the other ranks when one fails, since they give the verdict. --wait ends a frozen one.
step=(srun --kill-on-bad-exit=0 --wait=90)
step+=(--export=ALL) # or after `sbatch --export=NONE` the ranks would lose the modules and settings above
if [[ $launcher == torchrun ]]; then
  ranks=$SLURM_NTASKS_PER_NODE
  first_host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
  step+=(--ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpus-per-task=$((cpus * ranks)))
  # torchrun would kill the ranks 30 s after a SIGTERM, saved or not. It ignores the signal; Slurm sends them their own.
  step+=(sh -c 'trap "" TERM USR1; exec "$@"' sh)
  trainer=(
    torch.distributed.run --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="$ranks" --max-restarts="$max_restarts"
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" --rdzv-endpoint="$first_host:$((29000 + SLURM_JOB_ID % 1000))"
    --signals-to-handle=SIGINT -m torch_impl.train
  )
  max_restarts=0 # torchrun has them, and needs no new place in the queue
else
  step+=(--cpus-per-task="$cpus")
  trainer=("${launcher}_impl.train")
fi

# The trainer times its steps, and stops early enough for a save. Slurm has this variable from 23.02.
export TWINRING_END_TIME=${SLURM_JOB_END_TIME:-}
if [[ -z $TWINRING_END_TIME && $(SLURM_TIME_FORMAT=%s scontrol show job "$id") =~ [[:space:]]EndTime=([0-9]{10}) ]]; then
  TWINRING_END_TIME=${BASH_REMATCH[1]}
fi
earlier_status=$(cat -- "$run/status.json" 2>/dev/null)

# The signal is a backstop. The stop file reaches the ranks under any launcher, and at any moment of their start.
out_of_time=false
trap 'out_of_time=true; mkdir -p -- "$run" && touch -- "$run/STOP"' USR1
# On scancel, or at the end of a preemption's grace, Slurm signals the ranks too. Stay while they save.
cancelled=false
trap 'cancelled=true' TERM

"${step[@]}" ${unset_on_amd+"${unset_on_amd[@]}"} python -m "${trainer[@]}" --run.dir="$run" "$@" &
job=$!
while kill -0 "$job" 2>/dev/null; do wait "$job"; done # a trap ends a wait early
wait "$job"
status=$?
$out_of_time && rm -f -- "$run/STOP"
last_status=$(cat -- "$run/status.json" 2>/dev/null)
if [[ $last_status != "$earlier_status" && $last_status == *'"reason": "the time limit of the job"'* ]]; then
  out_of_time=true
fi

requeue() {
  echo "$1; requeueing"
  scontrol requeue "$id"
}

# At the start of its grace Slurm signals the ranks, and not this script. Before 24.05, a job that ends then is over.
is_preempted() {
  [[ $(scontrol show job "$id") =~ PreemptTime=[0-9] ]]
}

saves_nothing() {
  sed -n '/^\[checkpoint\]/,/^\[/p' -- "$run/config.toml" 2>/dev/null | grep -qx 'every = 0'
}

if $cancelled; then
  : # if that was a preemption, Slurm requeues the job itself
elif is_preempted && ! grep -qs '"state": "finished"' -- "$run/status.json"; then
  requeue "preempted"
elif $out_of_time && saves_nothing; then
  echo "the time limit is near, and with checkpoint.every=0 a requeue would only begin again"
elif $out_of_time && grep -qs '"state": "stopped"' -- "$run/status.json"; then
  requeue "the time limit is near"
elif ((status != 0 && status != 2)) && [[ -e $run/hang_report.json ]]; then # bad input, or a run that gave up, would only repeat
  echo "status $status" >>"$run/faults_of_job_$SLURM_JOB_ID"
  faults=$(wc -l <"$run/faults_of_job_$SLURM_JOB_ID")
  ((faults <= max_restarts)) && requeue "fault $faults of at most $max_restarts"
fi
exit "$status"
