#!/usr/bin/env bash
# One task of the job array: runs its line of the list $1. On Slurm's warning signal it saves and requeues.
set -u
trap 'warned=1; kill -TERM "${run:-}"' USR1
trap 'kill -TERM "${run:-}"' TERM
eval "words=($(sed -n "${SLURM_ARRAY_TASK_ID}p" "$1"))"
# shellcheck disable=SC2154 # the eval above sets it: the run's folder, then its command
folder=${words[0]}
mkdir -p "$folder"
"${words[@]:1}" >> "$folder/log.txt" 2>&1 &
run=$!
while kill -0 "$run" 2> /dev/null; do wait "$run"; done # a signal ends a wait early
wait "$run"
status=$?
if ((status == 0)); then
    [[ $2 == keep ]] || rm -f "$folder/resume.pt"
elif [[ -v warned ]]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit "$status"
