"""The `compute:` section, and the job scripts that follow from it."""

import asyncio
import os
import re
import socket
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

import dask
import pytest
from support.runs import write_cells

import scdimred as sd
from scdimred.engine.cluster import network
from scdimred.engine.cluster.batch import SYSTEMS, parse_duration, quoted
from scdimred.engine.cluster.client import active_client
from scdimred.engine.cluster.launchers import BatchWorker, batch_workers
from scdimred.pipeline.config.compute import Compute
from scdimred.pipeline.config.model import load_config
from scdimred.pipeline.submit import job_script, submit


def script_of(compute, folder=Path("job")):
    return job_script(compute, compute.batch(compute.submit_to), ["run.yaml"], folder)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("12:00:00", 43200), ("2-01:00:30", 176430), ("100:00:00", 360000), ("90m", 5400), ("1.5 h", 5400)],
)
def test_durations(text, seconds):
    assert parse_duration(text, "walltime") == seconds


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"walltime": "12:00"}, "not a length of time"),
        ({"walltime": "720"}, "not a length of time"),
        ({"walltime": "0m"}, "not a length of time"),
        ({"memory": 16}, "unit"),
        ({"workers": 0}, "1 or more"),
        ({"threads": 4}, "compute.workers is the number of threads"),
        ({"cluster": "local", "threads": 0}, "1 or more"),
        ({"cluster": "slrum"}, "Did you mean 'slurm'"),
        ({"cluster": "slurm", "workers": 2}, "compute.memory"),
        ({"cluster": "running"}, "address"),
        ({"address": "tls://127.0.0.1:1"}, "cluster: running"),
        ({"cluster": "running", "address": "somewhere"}, "tls://host"),
        ({"queue": "long queue"}, "letters, digits"),
        ({"account": "lab\necho"}, "letters, digits"),
        ({"directives": ["--qos=a\necho"]}, "one line"),
        ({"directives": ["qos=a"]}, "starts with an option"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(sd.InputError, match=message):
        Compute(**settings)


def test_settings_hold_only_inside_the_block(tmp_path):
    before = repr(sd.settings)
    with Compute(workers=3, memory="2GB", scratch=tmp_path).apply(tmp_path):
        assert (sd.settings.workers, sd.settings.memory, sd.settings.scratch) == (3, 2 * 10**9, tmp_path)
    assert repr(sd.settings) == before


@pytest.mark.parametrize(
    ("system", "lines"),
    [
        ("slurm", ["#SBATCH -t 12:00:00", "#SBATCH -A 0123", "#SBATCH --cpus-per-task=2", "#SBATCH --requeue"]),
        ("pbs", ["#PBS -l walltime=12:00:00", "#PBS -A 0123", 'qsub <<<"$scdimred_script"']),
        ("sge", ["#$ -l h_rt=12:00:00", "#$ -P 0123", "exit 99"]),
        ("lsf", ["#BSUB -W 12:00", '#BSUB -P "0123"', "#BSUB -n 2", 'bsub <<<"$scdimred_script"']),
    ],
)
def test_unquoted_yaml_reaches_the_script_as_it_was_meant(tmp_path, system, lines):
    section = f"{{submit_to: {system}, workers: 2, memory: 16GB, walltime: 12:00:00, account: 0123}}"
    (tmp_path / "run.yaml").write_text(f"input: a.h5ad\noutput: out\nsteps: [log1p]\ncompute: {section}")
    script = script_of(load_config(tmp_path / "run.yaml").compute)
    assert set(lines) <= set(script.splitlines())
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)


@pytest.mark.parametrize(("cluster", "processes"), [("threads", 1), ("local", 3), ("slurm", 1)])
def test_a_job_asks_for_the_budgets_of_all_its_processes(cluster, processes):
    script = script_of(Compute(cluster=cluster, workers=2, memory="16GB"))
    assert 1 <= int(re.search(r"--mem=(\d+)M", script)[1]) * 2**20 / (processes * 16e9) < 1.15


def requests(system, *directives):
    """The directives of a job of 2 cores and 16 GB."""
    script = script_of(Compute(submit_to=system, workers=2, memory="16GB", directives=directives))
    return re.findall(r"^#(?:SBATCH|PBS|\$|BSUB) (.*)", script, re.M)


@pytest.mark.parametrize(
    ("system", "directive", "replaced"),
    [
        ("slurm", "--mem-per-cpu=9G", ["--mem=16785M"]),
        ("slurm", "--mem-per-gpu 9G", ["--mem=16785M"]),
        ("slurm", "--mem=0", ["--mem=16785M"]),
        ("slurm", "--mem-bind=local", []),
        ("slurm", "--cpus-per-gpu=2", ["--cpus-per-task=2"]),
        ("pbs", "-l nodes=1:ppn=2,mem=18gb", ["-l select=1:ncpus=2:mem=16785MB"]),
        ("pbs", "-l select=1:ncpus=2:mem=18gb:arch=x", ["-l select=1:ncpus=2:mem=16785MB"]),
        ("lsf", '-R "rusage[mem=9000] span[ptile=2]"', ['-R "span[hosts=1]"', '-R "rusage[mem=16785MB]"']),
        ("lsf", '-R "rusage[tmp=9000]"', []),
        ("lsf", "-n 4", ["-n 2"]),
    ],
)
def test_a_directive_takes_the_place_of_our_request_for_the_same_thing(system, directive, replaced):
    ours = requests(system)
    assert set(replaced) <= set(ours)
    assert requests(system, directive) == [*(line for line in ours if line not in replaced), directive]


@pytest.mark.parametrize(
    ("system", "site"),
    [
        ("slurm", {"job-cpu": 36, "job-mem": "1G"}),
        ("pbs", {"resource-spec": "select=1:ncpus=36:mem=1GB"}),
        ("lsf", {"ncpus": 36, "mem": 10**9}),
        ("sge", {}),
    ],
)
def test_a_sites_settings_replace_neither_our_request_nor_the_place_of_logs(system, site, tmp_path):
    ours, site = requests(system), {**site, "log-directory": str(tmp_path), "queue": "theirs"}
    with dask.config.set({f"jobqueue.{system}.{key}": value for key, value in site.items()}):
        found = requests(system)
    assert len(found) == len(ours) + 1 and [line for line in found if not line.endswith(" theirs")] == ours


def test_an_lsf_job_reserves_its_memory():
    assert '-R "rusage[mem=16785MB]"' in requests("lsf")


def test_threads_without_slots_on_sge_are_warned_of(caplog):
    requests("sge", "-pe smp 2")
    assert not caplog.messages
    requests("sge")
    assert "-pe NAME 2" in caplog.text


def test_a_job_needs_its_resources_named():
    with pytest.raises(sd.InputError, match=r"compute\.memory"):
        script_of(Compute(workers=2))


def test_words_of_a_command_stay_text():
    words = ["a b", "it's", "$HOME", "`pwd`", "x;y", "*", '"', "{0}", "100%"]
    shown = subprocess.run(["bash", "-c", quoted("printf", r"%s\n", *words)], capture_output=True, text=True)
    assert shown.stdout.splitlines() == words
    with pytest.raises(sd.InputError, match="line break"):
        quoted("a\nb")


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_missing_batch_system_is_named(system, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(sd.InputError, match=f"not found.*{system} cluster"):
        Compute().batch(system).submit("", tmp_path)


def stand_in(monkeypatch, folder, **scripts):
    """Programs of these names, ahead of any real ones."""
    (folder := folder / "bin").mkdir(exist_ok=True)
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/bash\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")


@pytest.mark.parametrize(
    ("system", "answer", "cancelled"),
    [
        ("slurm", '[ "$1" = --parsable ] && echo 4711 || echo Submitted batch job 4711', "4711"),
        ("slurm", "echo '4711;other'", "--clusters=other 4711"),
        ("pbs", "echo 4711.head-01.example", "4711.head-01.example"),
        ("sge", '[ "$1" = -terse ] && echo 4711 || echo Your job 4711 has been submitted', "4711"),
        ("lsf", "echo 'Job <4711> is submitted to default queue <normal>.'", "4711"),
    ],
)
def test_only_our_own_job_is_cancelled_whatever_the_banner(tmp_path, monkeypatch, system, answer, cancelled):
    batch = Compute().batch(system)
    submitting = f"cat >/dev/null; echo Welcome to Stampede3; echo 2 checks passed; {answer}; echo 15 jobs are ahead"
    cancelling = f'echo "$@" >>{tmp_path}/cancelled'
    stand_in(monkeypatch, tmp_path, **{batch.submit_command: submitting, batch.cancel_command: cancelling})
    with batch_workers(tmp_path, b"{}") as watchdog:
        worker = BatchWorker("", "worker-1", tmp_path, b"{}", batch, 1, 10**9, watchdog)
        asyncio.run(worker.start())
        asyncio.run(worker.close())
    assert set((tmp_path / "cancelled").read_text().splitlines()) == {cancelled}


@pytest.mark.parametrize("printed", ["Welcome to Stampede3", "3\n4711"])
def test_a_job_id_is_never_guessed(tmp_path, monkeypatch, printed):
    stand_in(monkeypatch, tmp_path, sbatch=f"cat >/dev/null; echo '{printed}'")
    with pytest.raises(sd.InputError, match="id cannot be told"):
        Compute().batch("slurm").submit("", tmp_path)


def test_a_job_runs_neither_the_script_nor_the_config_in_its_folder(tmp_path, monkeypatch):
    ends_at_the_wall_time = f'cat "${{@: -1}}" >{tmp_path}/read; exit 143'
    stand_in(monkeypatch, tmp_path, qsub=f"cat >{tmp_path}/queued; echo 1.head", timeout=ends_at_the_wall_time)
    write_cells(tmp_path / "a.h5ad")
    text = "input: a.h5ad  # it's $γ\noutput: out\ncompute: {submit_to: pbs, workers: 1, memory: 1GB}\n"
    (file := tmp_path / "run.yaml").write_text(text)
    _, folder = submit(load_config(file), file, [])
    for path in (file, *folder.iterdir()):
        path.write_text("edited")
    script = (tmp_path / "queued").read_text().replace("wait $run\nstatus=$?", "wait $run\nstatus=$? SECONDS=99999")
    (tmp_path / "spooled").write_text(script)
    subprocess.run(["bash", tmp_path / "spooled"], cwd=folder, check=True)
    assert (tmp_path / "read").read_text() == text
    assert (tmp_path / "queued").read_text() == script


def test_a_worker_refuses_a_ticket_that_was_replaced(tmp_path, monkeypatch):
    stand_in(monkeypatch, tmp_path, sbatch=f"cat >{tmp_path}/queued; echo 1", scancel="")
    with batch_workers(tmp_path, b"{}") as watchdog:
        asyncio.run(BatchWorker("", "worker-1", tmp_path, b"{}", Compute().batch("slurm"), 1, 10**9, watchdog).start())
        (tmp_path / "ticket.json").write_text('{"threads": 1}')
        worker = subprocess.run(["bash", tmp_path / "queued"], capture_output=True, text=True)
    assert worker.returncode and "not as the run wrote it" in worker.stderr


def test_starting_batch_workers_leaves_ctrl_c_as_it_was(tmp_path, monkeypatch):
    stand_in(monkeypatch, tmp_path, sbatch="cat >/dev/null; echo 1", scancel="")
    script = """if True:
        import pathlib, signal, sys
        from scdimred.pipeline.config.compute import Compute
        before = signal.getsignal(signal.SIGINT)
        with Compute(cluster="slurm", workers=1, memory="1GB", interface=sys.argv[2]).apply(pathlib.Path(sys.argv[1])):
            assert signal.getsignal(signal.SIGINT) is before
    """
    subprocess.run([sys.executable, "-c", script, tmp_path, socket.if_indextoname(1)], check=True)  # on loopback


@pytest.mark.parametrize(
    ("of_name", "routes", "chosen"),
    [
        ("127.0.1.1", [("docker0", "0000FFFF"), ("eth0", "00000000"), ("ib0", "000000FF")], "address of eth0"),
        ("127.0.0.1", [("docker0", "0000FFFF"), ("ib0", "000000FF")], "address of ib0"),
        ("127.0.1.1", [], "127.0.1.1"),
        ("192.0.2.7", [("eth0", "00000000")], "192.0.2.7"),
    ],
)
def test_a_host_name_on_loopback_gives_way_to_a_network(tmp_path, monkeypatch, of_name, routes, chosen):
    set_network(monkeypatch, tmp_path, of_name, routes)
    monkeypatch.setattr(network, "get_ip_interface", "address of {}".format)
    assert network.address_for_other_nodes() == chosen


def set_network(monkeypatch, folder, address_of_name, routes):
    lines = [f"{interface}\t0\t0\t0001\t0\t0\t0\t{mask}\t0\t0\t0\n" for interface, mask in routes]
    (folder / "route").write_text("".join(["Iface\n", *lines]))
    monkeypatch.setattr(network, "ROUTES", folder / "route")
    monkeypatch.setattr(socket, "gethostbyname", lambda name: address_of_name)


def test_a_worker_joins_a_driver_whose_name_is_127_0_1_1_and_whose_clock_is_ahead(tmp_path, monkeypatch):
    class Ahead(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(hours=14)

    monkeypatch.setattr(network, "datetime", Ahead)
    set_network(monkeypatch, tmp_path, "127.0.1.1", [(socket.if_indextoname(1), "00000000")])  # a route on loopback
    stand_in(monkeypatch, tmp_path, sbatch="cat >job.sh; bash job.sh >job.log 2>&1 & echo 1", scancel="")
    with Compute(cluster="slurm", workers=1, memory="1GB").apply(tmp_path):
        assert active_client().scheduler.address.startswith("tls://127.0.0.1:")
        assert active_client().submit(os.getpid).result() != os.getpid()


def test_an_unknown_interface_is_named(tmp_path):
    compute = Compute(cluster="slurm", workers=1, memory="1GB", interface="absent0")
    with pytest.raises(sd.InputError, match=r"absent0.*compute\.interface"), compute.apply(tmp_path):
        pass


def test_a_scheduler_that_is_not_there_is_named(tmp_path):
    with socket.socket() as unheard, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unheard.bind(("127.0.0.1", 0))
        for address in (f"tcp://127.0.0.1:{unheard.getsockname()[1]}", str(tmp_path / "scheduler.json")):
            running = Compute(cluster="running", address=address)
            with pytest.raises(sd.InputError, match=re.escape(address)), running.apply(tmp_path):
                pass
