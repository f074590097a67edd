"""The `compute:` section, and the job scripts that follow from it."""

import re
import socket
import subprocess
from pathlib import Path

import dask
import pytest

import scdimred as sd
from scdimred.engine.cluster.batch import SYSTEMS, parse_duration, quoted
from scdimred.pipeline.compute import Compute
from scdimred.pipeline.config import load_config
from scdimred.pipeline.submit import job_script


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
        ("pbs", ["#PBS -l walltime=12:00:00", "#PBS -A 0123", "qsub <job.sh"]),
        ("sge", ["#$ -l h_rt=12:00:00", "#$ -P 0123", "qsub <job.sh"]),
        ("lsf", ["#BSUB -W 12:00", '#BSUB -P "0123"', "#BSUB -n 2", "bsub <job.sh"]),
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
