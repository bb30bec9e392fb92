"""tools/sweep.py on a real Slurm: a private one-node cluster on loopback, which the test starts and stops.

Needs root and Debian's slurm-wlm and munge. Run with: pytest -m slurm
"""

import ipaddress
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from test_sweep import AWKWARD, SMALL, SWEEP, jobs_of, same_weights, saved_step, wait_for

import report
from adat_rqdia.sweeps.job import Job
from helpers import listening

pytestmark = pytest.mark.slurm

# One CPU, so that a job in the partition "urgent" pre-empts the sweep's.
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=1 RealMemory=32000
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
URGENT_JOB = "sbatch --partition=urgent --output=/dev/null --wrap=true".split()
OPTIONS = "--slurm --job.gpus 0 --job.cpus 1".split()


def output(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True).stdout


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module", autouse=True)
def cluster() -> Iterator[None]:
    host = socket.gethostname().partition(".")[0]
    if os.geteuid() or not all(map(shutil.which, ["munged", "slurmctld", "slurmd"])):
        pytest.skip("needs root, and: apt install slurm-wlm munge")
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm listens on the host name's address, which is not loopback here")
    with ExitStack() as cleanup, pytest.MonkeyPatch.context() as patch:
        home = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))  # short enough for a socket's path
        home.chmod(0o755)
        (home / "slurm.conf").write_text(
            CONFIG.format(host=host, home=home, ports=[free_port(), free_port()])
        )
        for name, value in {"SLURM_CONF": home / "slurm.conf", "HOME": home, "OMP_NUM_THREADS": 1}.items():
            patch.setenv(name, str(value))

        def start(*command: str) -> None:
            cleanup.callback(cleanup.enter_context(subprocess.Popen(command)).terminate)

        subprocess.run(["mungekey", f"--keyfile={home}/munge.key"], check=True)
        files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        wait_for((home / "munge.socket").exists, 10)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: "idle" in output("sinfo"), 30)
        yield
        output("scancel", "--me")
        wait_for(lambda: not output("squeue", "--noheader"))


def job_id(job: Job) -> str:
    return (job.folder / "slurm_job.txt").read_text().strip()


def script_pid(job: Job) -> int:
    pids = re.findall(r"(?m)^(\d+)", output("scontrol", "listpids"))
    return next(
        int(pid) for pid in pids if os.fsencode(job.folder) in Path(f"/proc/{pid}/cmdline").read_bytes()
    )


def test_runs_outlast_preemption_the_time_limit_ctrl_c_and_a_lost_sweep(tmp_path, capsys):
    out, flags = tmp_path / AWKWARD, ["--total-timesteps", "3000", "--checkpoint-seconds", "0", *SMALL]
    command = [
        *SWEEP,
        *"rqdia-table2 --envs qbert --seeds 1".split(),
        *OPTIONS,
        "--out",
        str(out),
        "--",
        *flags,
    ]
    job, other = jobs_of("rqdia-table2", envs=["qbert"], seeds=[1], flags=" ".join(flags), out=out)
    steps = [0]

    def train_on(attempt: int) -> None:
        """Until the script, started for this time, has saved. Then freeze it, so that it cannot finish."""
        wait_for(lambda: job.log.exists() and job.log.read_text().count("To continue") == attempt)
        wait_for(lambda: (job.folder / "checkpoint.pt").exists() and saved_step(job) > steps[-1])
        os.kill(script_pid(job), signal.SIGSTOP)
        steps.append(saved_step(job))

    with ExitStack() as cleanup:

        def start_sweep() -> subprocess.Popen:
            process = cleanup.enter_context(
                subprocess.Popen(
                    command, cwd=tmp_path, stderr=subprocess.PIPE, text=True, preexec_fn=listening
                )
            )
            cleanup.callback(process.kill)
            return process

        first = start_sweep()
        train_on(1)
        number = job_id(job)
        assert number.endswith("_0") and job_id(other) == number[:-1] + "1"
        output("scontrol", "hold", job_id(other))

        subprocess.run(URGENT_JOB, check=True)
        train_on(2)
        assert "PREEMPTION" in (out / "slurm" / f"{number}_0_log.out").read_text()

        # With a grace time, Slurm does not requeue a job that exits before the time is over.
        subprocess.run(["scontrol", "update", "PartitionName=normal", "GraceTime=60"], check=True)
        subprocess.run(URGENT_JOB, check=True)
        train_on(3)

        # The time limit: with two minutes in all, Slurm's warning is due.
        subprocess.run(["scontrol", "update", f"JobId={number}", "TimeLimit=2"], check=True)
        train_on(4)

        # A new sweep takes over from a lost one, and its Ctrl-C cancels the jobs.
        assert first.poll() is None
        first.kill()
        second = start_sweep()
        assert any("Already in Slurm's queue: 2" in line for line in second.stderr)
        second.send_signal(signal.SIGINT)
        assert second.wait(60) == 130 and job_id(job) == number
        wait_for(lambda: not output("squeue", "--noheader"))

        assert start_sweep().wait(300) == 0

    subprocess.run([*job.command[:-1], tmp_path / "unbroken"], check=True)
    assert same_weights(job.folder, tmp_path / "unbroken")
    capsys.readouterr()
    report.main([str(out), "--json"])
    assert set(json.loads(capsys.readouterr().out)) == {"DER", "DER+rQdia"}


def test_a_refused_submission_and_a_failed_run_are_named(tmp_path):
    out = tmp_path / AWKWARD.replace("%", "")  # so Slurm gets this path itself
    command = [*SWEEP, "rqdia_der_atari", "--out", str(out), *OPTIONS]
    refused = subprocess.run([*command, "--job.partition", "absent"], capture_output=True, text=True)
    assert (
        refused.returncode == 1
        and "invalid partition" in refused.stderr
        and "Traceback" not in refused.stderr
    )

    (job,) = jobs_of("rqdia_der_atari", out=out)
    (job.folder / "model.pt").write_text("damaged")
    failed = subprocess.run([*command, "--job.sbatch", f"comment={AWKWARD}"], capture_output=True, text=True)
    assert (
        failed.returncode == 1 and "model.pt, which may be" in failed.stderr and str(job.log) in failed.stderr
    )
    slurm_log = out / "slurm" / f"{job_id(job)}_0_log.out"
    assert str(slurm_log) in failed.stderr and "ended with status 1" in slurm_log.read_text()
    assert f"Comment={AWKWARD}" in output("scontrol", "show", "job", job_id(job))
