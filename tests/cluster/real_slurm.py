"""A real Slurm of two nodes, on the loopback interface of a network namespace.

Each node has two pretended GPUs, which Slurm hands out like real ones. Jobs in `urgent` pre-empt those in
`spare`, after a grace time.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.processes import PATIENCE_SECONDS, run, wait_for

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey")

_CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
KillWait=120
MessageTimeout=60
MinJobAge=3600
MaxArraySize=2
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=batch_sched_delay=0,sched_interval=1
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
NodeName=n[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17002] CPUs=8 Gres=gpu:fake:2
PartitionName=main Nodes=ALL Default=YES PreemptMode=OFF
PartitionName=spare Nodes=ALL PreemptMode=REQUEUE GraceTime=300
PartitionName=urgent Nodes=ALL PreemptMode=OFF PriorityTier=2
"""
# A node sees only its own processes, so slurmd can signal no others. The shell reaps the orphans.
_NODE = ["unshare", "--pid", "--mount-proc", "--kill-child", "bash", "-c", '"$@"; exit', "node"]
_OVER = {"COMPLETED", "CANCELLED", "FAILED", "TIMEOUT", "NODE_FAIL", "PREEMPTED"}


def find(program):
    return shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


@contextmanager
def private_network():
    """Yields the words that run a command in a new network with only loopback, or none if that is refused."""
    if not all(map(find, ("unshare", "nsenter", "ip"))):
        yield []
        return
    # Without a second address, getaddrinfo takes the namespace for one that has no IPv4.
    script = f"{find('ip')} link set lo up && {find('ip')} addr add 127.0.0.2/8 dev lo && echo up && exec cat"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([find("unshare"), "--net", "sh", "-c", script], **pipes) as holder:
        yield [find("nsenter"), f"--net=/proc/{holder.pid}/ns/net"] if holder.stdout.readline() else []


@dataclass(frozen=True)
class Slurm:
    folder: Path
    network: list

    @property
    def node_local(self):
        """A path at which each node has a folder of its own."""
        return self.folder / "local"

    def run(self, *command, **environment):
        return run([*self.network, *command], SLURM_CONF=str(self.folder / "slurm.conf"), **environment)

    def ask(self, *command, **environment):
        result = self.run(*command, **environment)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def job(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.ask("scontrol", "show", "job", job_id)))

    def is_over(self, job_id):
        """A job that is being requeued shows as COMPLETING and then PENDING."""
        return self.job(job_id)["JobState"] in _OVER

    def ending(self, job_id):
        wait_for(lambda: self.is_over(job_id))
        return self.job(job_id)

    def submit(self, *arguments, **environment):
        """Run `dstrain submit`, and return the job's id and its log."""
        printed = self.ask(sys.executable, "-m", "dstrain", "submit", *arguments, **environment)
        job_id, log = re.fullmatch(r"Submitted job (\d+)\nLog: (.*)", printed).groups()
        return job_id, Path(log)

    def wait_for_pause(self, job_id, log):
        wait_for(lambda: Path("paused").exists() or self.is_over(job_id))
        assert Path("paused").exists(), log.read_text()
        Path("paused").unlink()

    def preempt(self):
        """Take both nodes from the jobs in `spare`, for a moment."""
        words = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true"]
        return self.ask("sbatch", "--parsable", *words)

    def reach_time_limit(self, job_id):
        """Move the job's limit into the past. Slurm looks at limits every 30 seconds."""
        self.ask("scontrol", "update", f"JobId={job_id}", "EndTime=now")

    def fail_node(self, name, job_id):
        """Declare a node down until the job has left its other one. Its tasks get no time to save."""
        self.ask("scontrol", "update", f"NodeName={name}", "State=DOWN", "Reason=test")
        wait_for(lambda: self.job(job_id)["JobState"] not in ("RUNNING", "COMPLETING"))
        self.ask("scontrol", "update", f"NodeName={name}", "State=RESUME")


@contextmanager
def running_slurm(folder, network):
    slurm = Slurm(folder, network)
    (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # or slurmd would want systemd
    (folder / "gres.conf").write_text(
        "Name=gpu Type=fake File=/dev/zero\nName=gpu Type=fake File=/dev/full\n"
    )
    for name in ("state", "spool-n1", "spool-n2", "local", "local-n2"):
        (folder / name).mkdir()
    slurm.ask(find("mungekey"), "--create", f"--keyfile={folder}/munge.key")
    files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge = [f"--{option}={folder}/munge.{suffix}" for option, suffix in files.items()]
    own_folder = ["sh", "-c", 'mount --bind "$0-n2" "$0" && exec "$@"', slurm.node_local]
    with ExitStack() as stack:
        daemons = [stack.enter_context(_daemon(slurm, find("munged"), "--foreground", "--force", *munge))]

        def is_up(condition):
            assert all(daemon.poll() is None for daemon in daemons), (folder / "daemons.log").read_text()
            return condition

        wait_for(lambda: is_up((folder / "munge.sock").exists()))
        daemons += [
            stack.enter_context(_daemon(slurm, find("slurmctld"), "-D", "-c")),
            stack.enter_context(_daemon(slurm, *_NODE, find("slurmd"), "-D", "-N", "n1")),
            stack.enter_context(_daemon(slurm, *_NODE, *own_folder, find("slurmd"), "-D", "-N", "n2")),
        ]
        wait_for(lambda: is_up(slurm.run("sinfo", "-h", "-p", "main", "-o", "%D %t").stdout == "2 idle\n"))
        try:
            yield slurm
        finally:
            slurm.run("scancel", "--full", "--signal=KILL", "--user=root")
            slurm.run("scancel", "--user=root")
            wait_for(lambda: not slurm.run("squeue", "--noheader").stdout)


@contextmanager
def _daemon(slurm, *command):
    environment = {**os.environ, "SLURM_CONF": str(slurm.folder / "slurm.conf")}
    with (slurm.folder / "daemons.log").open("ab") as log:
        process = subprocess.Popen([*slurm.network, *command], env=environment, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()  # unshare ignores SIGTERM
        process.wait(PATIENCE_SECONDS)
