#!/bin/bash
{{directives}}

# This script requeues the job itself: the ranks may run in a container, without Slurm's programs.
job=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}
restarts=${SLURM_RESTART_COUNT:-0} step= requeued=
{{limits}}

# Variables such as SQUEUE_STATES would change what Slurm's programs do.
slurm() (
    unset "${!SQUEUE_@}" "${!SCANCEL_@}" "${!SCONTROL_@}" "${!SINFO_@}" SLURM_CLUSTERS SLURM_JSON SLURM_YAML
    SLURM_TIME_FORMAT=standard "$@"
)

read_job_state() {
    read -r job_state preempted_at job_reason \
        <<<"$(slurm squeue --noheader --states=all --Format=State:30,PreemptTime:30,Reason:30 --jobs="$job")"
}

# requeue CAUSE [Incomplete]. With Incomplete, Slurm leaves alone a job that was cancelled a moment ago.
requeue() {
    [[ $requeued ]] && return 1
    requeued=yes
    if ((max_requeues == 0)); then # the ranks may know only that Slurm stopped them
        echo "Job $job does not requeue itself after $1."
        return 1
    fi
    trap '' TERM # Slurm ends a requeued job with it
    if ((restarts >= max_requeues)); then
        echo "Job $job has used its $max_requeues requeues. Submit it again to continue."
        return 1
    fi
    echo "Requeueing job $job after $1 ($((restarts + 1)) of at most $max_requeues)."
    for seconds in 0 10; do # the controller may be busy
        sleep "$seconds"
        slurm scontrol requeue "${@:2}" "$job" && return 0
    done
    echo "Job $job could not be requeued. Submit it again to continue."
    return 1
}

reset_failures() {
    rm -f "$failures_file"
}

check_failures() {
    ((failures <= max_retries)) && return 0
    echo "Error: job $job has lost a rank or a node again after $max_retries retries, so it ends." >&2
    reset_failures
    exit 1
}

# Slurm is ending the job. After a node's failure or a pre-emption, it does the requeue itself.
on_end() {
    [[ $(slurm sinfo --all --noheader --states=down --format=%N --nodes="$SLURM_JOB_NODELIST") ]] || reset_failures
    [[ $job_reason != TimeLimit ]] || requeue "its time limit" || true
}

# Without --state, scancel would keep trying to signal a job that is already ending.
forward() {
    slurm scancel --state=RUNNING --signal="$1" "$job" 2>/dev/null || true
}

on_term() {
    forward TERM
    read_job_state
    [[ $job_state == RUNNING ]] || on_end
    [[ $step ]] || exit 143
}

# A dead node cannot report, so each start counts as a failure until it ends in another way.
failures=0
((restarts == 0)) || failures=$(cat "$failures_file" 2>/dev/null)
check_failures
echo $((++failures)) >"$failures_file"

# A signal may reach this shell alone. It passes the signal on, and stays while the ranks save.
trap 'forward USR1' USR1
trap 'forward USR2' USR2
trap on_term TERM

trap 'echo "Error: the job script failed at: $BASH_COMMAND" >&2; reset_failures; exit 1' ERR
{{carried}}
{{setup}}
{{frozen_config}}
trap - ERR
set +eu

{{environment}}
export DSTRAIN_BATCH_NODE=$(slurm sinfo --all --noheader --format=%N=%o --nodes="$SLURMD_NODENAME")
# Triton's usual cache is in the home folder, where nodes would race over NFS.
export TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$(mktemp -u /tmp/dstrain-triton-XXXXXXXXXX)}"

{{command}} &
step=$!
while kill -0 "$step" 2>/dev/null; do
    wait "$step"
done
wait "$step"
code=$?

case $code in
0 | 2) # done, or a mistake in the input
    reset_failures
    exit "$code"
    ;;
138 | 140) cause="the time-limit signal" ;;
75 | 134 | 135 | 137 | 139) cause="the loss of a rank" ;; # hung or gone, SIGABRT, SIGBUS, SIGKILL, SIGSEGV
*) cause= ;;
esac
read_job_state
[[ $preempted_at == [0-9]* ]] && cause="a pre-emption"

if [[ $job_state && $job_state != RUNNING ]]; then
    on_end
elif [[ $cause == "the loss of a rank" ]]; then
    check_failures
    requeue "$cause" Incomplete || reset_failures
else
    reset_failures
    [[ $cause ]] && requeue "$cause" Incomplete
fi
exit "$code"
