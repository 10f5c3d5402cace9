#!/usr/bin/env bash
# Train under Slurm, and requeue until the run has ended. Submit it where torchrun is on the PATH:
#
#   sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 launch/slurm.sbatch RUN_DIR [flags of arcring.train]
#
# N_PROC is the ranks on a node (default: one for each GPU). MASTER_PORT is chosen from the job's id unless set.
# --mem=0 asks for all of a node's memory, which --exclusive alone does not grant.
#
#SBATCH --job-name=arcring
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

run_dir=${1:?usage: sbatch launch/slurm.sbatch RUN_DIR [flags of arcring.train]}
shift
status() { cat "$run_dir/status.json" 2>/dev/null; }

# SIGUSR1 would kill torchrun, and SIGTERM to srun kills its tasks. So Slurm is asked to send SIGTERM to the step.
warned=false ended_by_slurm=false
trap 'warned=true; echo "slurm.sbatch: time is nearly up"; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
trap 'ended_by_slurm=true' TERM

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# A large checkpoint on a slow disk can take longer than the 30 seconds that torchrun allows after a signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}
before=$(status)
# With --wait, the other nodes get 45 seconds to end by themselves once one has.
# shellcheck disable=SC2016  # Each node expands its own number.
srun --kill-on-bad-exit=0 --wait=45 --cpus-per-task="${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" \
    bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${N_PROC:-gpu}" \
    --master-addr "$head" --master-port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -m arcring.train "$@" --out-dir "$run_dir" &
step=$!
while kill -0 "$step" 2>/dev/null; do wait "$step"; done # A signal interrupts `wait`.
wait "$step"
exit_status=$?

# torchrun's exit status cannot tell a preemption from a failure. A file that this launch did not write says nothing.
state=unknown
if [[ $(status) != "$before" && $(status) =~ \"state\":\ *\"([a-z]+)\" ]]; then state=${BASH_REMATCH[1]}; fi
echo "slurm.sbatch: the run's state is $state, and srun's exit status is $exit_status"

if [[ $state == finished || $state == stopped ]]; then
    exit 0
elif $ended_by_slurm; then # After scancel the job must end. After a preemption Slurm requeues it itself.
    exit "$exit_status"
elif [[ $state == preempted ]] || { $warned && [[ $state != failed ]]; }; then
    scontrol requeue "$SLURM_JOB_ID"
else
    exit "$exit_status"
fi
