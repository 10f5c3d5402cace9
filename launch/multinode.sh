#!/usr/bin/env bash
# One node of a job whose workers are all restarted when one fails. Run it on every node:
#
#   NNODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh RUN_DIR [flags of arcring.train]
#
# NNODES        The number of nodes, or MIN:MAX for a job that goes on as nodes come and go.
# NODE_RANK     0 on the node MASTER_ADDR, which hosts the rendezvous on MASTER_PORT (29400).
# N_PROC        Ranks on this node. The default is one for each GPU.
# NODE_ADDR     How the others reach this node. The default is its address on the route to MASTER_ADDR.
# MAX_RESTARTS  3.
#
# All nodes end within a minute once fewer than NNODES (or MIN) are left, or node 0 has gone.
# Exit status: 0 if the run has finished or its user stopped it, 75 if it was preempted, and otherwise 1.
set -u

run_dir=${1:?usage: launch/multinode.sh RUN_DIR [flags of arcring.train]}
shift
status() { cat "$run_dir/status.json" 2>/dev/null; }

# A large checkpoint on a slow disk can take longer than the 30 seconds that torchrun allows after a signal.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}
: "${NNODES:?set it to the number of nodes}" "${NODE_RANK:?set it to 0 on one node}" "${MASTER_ADDR:?name node 0}"
port=${MASTER_PORT:-29400}
address=${NODE_ADDR:-$(python3 -m arcring.runtime.network address "$MASTER_ADDR")}
before=$(status)
torchrun --nnodes "$NNODES" --nproc-per-node "${N_PROC:-gpu}" --max-restarts "${MAX_RESTARTS:-3}" \
    --rdzv-backend c10d --rdzv-id arcring --rdzv-endpoint "$MASTER_ADDR:$port" \
    --rdzv-conf "is_host=$((NODE_RANK == 0)),read_timeout=600" ${address:+--local-addr "$address"} \
    -m arcring.train "$@" --out-dir "$run_dir" &
agent=$!

# SIGUSR1 would kill torchrun, so it is passed on as SIGTERM.
signalled=false
trap 'signalled=true; kill -TERM "$agent"' TERM USR1 HUP
trap 'kill -INT "$agent"' INT
# The watchdog ends with torchrun. A signal to the whole process group must not end it sooner.
(trap '' TERM USR1 HUP; python3 -m arcring.runtime.network watch "$agent" "$MASTER_ADDR" "$port" "$NODE_RANK" "$NNODES" &)
while kill -0 "$agent" 2>/dev/null; do wait "$agent"; done # A signal interrupts `wait`.
wait "$agent"
exit_status=$?

# torchrun's exit status cannot tell a preemption from a failure. A file that this launch did not write says nothing.
state=unknown
if [[ $(status) != "$before" && $(status) =~ \"state\":\ *\"([a-z]+)\" ]]; then state=${BASH_REMATCH[1]}; fi

if [[ $state == finished || $state == stopped ]]; then
    exit 0
elif [[ $state == preempted ]] || $signalled; then
    exit 75
else
    exit $((exit_status != 0))
fi
