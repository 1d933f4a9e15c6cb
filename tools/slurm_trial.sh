#!/usr/bin/env bash
# Tries `run_all.sh --slurm` on a throw-away single-node Slurm on loopback, with a requeue in the middle of a run,
# and checks the run against one that was never stopped. Needs root, and:
#   apt-get install slurmctld slurmd slurm-client munge
set -euo pipefail
root=$(dirname "$(dirname "$(readlink -f "$0")")")
work=$(mktemp -d)
chmod 755 "$work"
daemons=()
trap 'kill "${daemons[@]}"; wait; rm -rf "$work"' EXIT

export SLURM_CONF="$work/slurm.conf"
cat > "$SLURM_CONF" << CONF
ClusterName=trial
SlurmctldHost=localhost(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=localhost Default=YES
CONF
(umask 077 && head -c 128 /dev/urandom > "$work/munge.key")
munged --foreground --force --key-file "$work/munge.key" --socket "$work/munge.socket" \
    --pid-file "$work/munged.pid" --seed-file "$work/munge.seed" 2> /dev/null &
daemons+=($!)
sleep 1
# In a namespace whose host name is localhost, so that both daemons listen on loopback alone.
for daemon in slurmctld slurmd; do
    unshare --uts sh -c "hostname localhost && exec $daemon -D" > "$work/$daemon.log" 2>&1 &
    daemons+=($!)
done

await() { timeout 600 bash -c "until $1; do sleep 1; done" _ "${@:2}"; }
await 'sinfo --noheader 2> /dev/null | grep -q idle'

grid=("$root/run_all.sh" --smoke --variants emb16 --seeds 0 --steps 1000)
run=Hopper-v4/emb16/seed0
"${grid[@]}" --slurm --out "$work/on slurm"
# shellcheck disable=SC2016 # await's own shell expands it
{
    await 'grep -qs "^step 300" "$1"' "$work/on slurm/$run/log.txt"
    scancel --batch --signal=USR1 --name=spiking-td7
    await 'test -e "$1"' "$work/on slurm/report/results.csv"
}
grep -E "^(Training|Saved)" "$work/on slurm/$run/log.txt"
grep -q "^Saved" "$work/on slurm/$run/log.txt"

"${grid[@]}" --out "$work/unbroken"
diff <(cut -d, -f4 --complement "$work/on slurm/$run/evals.csv") <(cut -d, -f4 --complement "$work/unbroken/$run/evals.csv")
test ! -e "$work/on slurm/$run/resume.pt"
echo "The requeued run matches the unbroken one."
