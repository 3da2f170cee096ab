"""The batch scripts, against stand-ins for Slurm that run each job at once and record what they were given."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

AWKWARD = """--config.data.paths=my "data"/it's $HOME;*.nc"""
STAND_IN = f"""#!{sys.executable} -S
import json, os, subprocess, sys
name, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
with open("calls", "a") as file:
    print(json.dumps([name, *arguments]), file=file)
rest = arguments[next((n for n, word in enumerate(arguments) if not word.startswith("--")), 0):]
if name == "sbatch":
    number = str(open("calls").read().count('"sbatch"'))
    array = {{"SLURM_ARRAY_JOB_ID": number, "SLURM_ARRAY_TASK_ID": "1"}} if "--array" in str(arguments) else {{}}
    subprocess.run(["bash", *rest], env=os.environ | array | {{"SLURM_JOB_ID": number}}, stdout=2)
    print(number + ";cluster")
elif name == "srun":
    sys.exit(subprocess.call(rest))
elif name == "python":
    print("a\\nb\\nc" * ("--list" in arguments))
    sys.exit(int(os.environ.get("STATUS", 0)))
"""


@pytest.fixture
def launch(tmp_path):
    for name in "sbatch", "srun", "scontrol", "python":
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    folder = shutil.copytree(ROOT / "launch", tmp_path / "my launch")

    def run(script, *arguments, status=0):
        environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "STATUS": str(status)}
        subprocess.run([folder / script, *arguments], cwd=tmp_path, env=environment, capture_output=True)
        calls = [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]
        return {name: [call[1:] for call in calls if call[0] == name] for name in ("sbatch", "python", "scontrol")}

    return run


def dependencies(calls):
    return [next((word.partition("=")[2] for word in call if "--dependency" in word), "") for call in calls["sbatch"]]


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not on the PATH")
def test_the_scripts_pass_shellcheck():
    subprocess.run(["shellcheck", *sorted(ROOT.glob("launch/*"))], check=True, cwd=ROOT)


def test_the_pipeline_chains_its_stages_and_passes_arguments_unchanged(launch):
    calls = launch("pipeline.sh", "-j", "several_nodes", "-p", "a b.py", "-p", "c.py:uk", "m.main", "my run", AWKWARD)
    assert (
        dependencies(calls) == ["", "", "afterok:1:2", *(f"afterok:{n}" for n in range(3, 7))] and not calls["scontrol"]
    )
    assert calls["python"][0] == ["-m", "downscaling", "prepare", "--config=a b.py"]
    assert calls["python"][2] == ["-m", "m.main", "--workdir=my run", AWKWARD, "--mode=train", "--no-scores"]
    assert calls["python"][6] == ["-m", "downscaling", "compare", "--output=my run/comparison", "--", "my run"]


@pytest.mark.parametrize(
    ("command", "on_gpus", "on_cpus"),
    [
        ("pipeline.sh m.main run", "train sample", "validate evaluate compare"),
        ("pipeline.sh -c other m.main run", "train sample cross", "validate evaluate compare"),
        ("study.sh one_gpu", "study cross", "compare"),
        ("sample.sh one_gpu 2 m.main", "sample", "join"),
    ],
)
def test_only_jobs_that_train_or_draw_hold_gpus(launch, command, on_gpus, on_cpus):
    calls, names = launch(*command.split()), {False: [], True: []}
    for call in calls["sbatch"]:
        names["cpu.sbatch" in str(call)] += [word.partition("=")[2] for word in call if "--job-name" in word]
    assert names == {False: on_gpus.split(), True: on_cpus.split()}


def test_a_failed_dry_run_queues_nothing(launch):
    calls = launch("pipeline.sh", "m.main", "run", AWKWARD, status=1)
    assert "--dry-run" in calls["python"][0] and not calls["sbatch"]


@pytest.mark.parametrize(
    ("command", "tail"),
    [(["study.sh", "one_gpu"], ["--run=1"]), (["sample.sh", "one_node", "3", "m.main"], ["--shares=3", "--share=1"])],
)
def test_an_array_has_a_task_for_each_part_and_then_a_job_for_the_whole(launch, command, tail):
    calls = launch(*command, AWKWARD)
    task, whole = next(call for call in calls["python"] if tail[-1] in call), calls["python"][-1]
    assert "--array=0-2" in calls["sbatch"][0] and dependencies(calls)[:2] == ["", "afterok:1"]
    assert task == whole + tail and whole[-1] == AWKWARD


@pytest.mark.parametrize(("status", "expected"), [(75, [["requeue", "1_1"], ["requeue", "2"]]), (1, [])])
def test_only_a_job_that_was_stopped_requeues_itself(launch, status, expected):
    assert launch("sample.sh", "one_gpu", "2", "m.main", status=status)["scontrol"] == expected
