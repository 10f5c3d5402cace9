"""The launch files, against their checkers and against our own flags."""

import os
import re
import shutil
import subprocess
import tomllib

import pytest
import yaml
from kubernetes_validate import validate

from arcring.config.request import Request
from tests.launch.commands import ENV, ROOT, free_port


def test_every_shell_script_passes_shellcheck():
    files = [path for folder in ("launch", ".ci") for path in (ROOT / folder).iterdir() if path.is_file()]
    scripts = [path for path in files if path.read_bytes().partition(b"\n")[0].endswith((b"bash", b"/sh", b" sh"))]
    assert {"slurm.sbatch", "multinode.sh", *(path.name for path in files if path.suffix == ".sh")} <= {
        path.name for path in scripts
    }
    result = subprocess.run(["shellcheck", "-x", *scripts], env=ENV, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def installer(root, driver, capability):
    """install.sh in a copy of the checkout, whose pip notes its calls and has one index, `good`."""
    (root / "launch").mkdir()
    for name in ("pyproject.toml", "launch/install.sh", "launch/constraints.txt"):
        shutil.copy(ROOT / name, root / name)
    answer = f'case "$1" in *driver_version) echo {driver};; *) echo {capability};; esac' if driver else "exit 9"
    python = """echo "$*" >> calls; mkdir -p .venv/bin; ln -s "$0" .venv/bin/ 2>&-; torch=${*: -1}
        [[ $* = *index-url* ]] || exit 0
        [[ $* = *good* ]] && mkdir -p ".venv/lib/python/site-packages/${torch/==/-}.dist-info"
    """
    for name, body in {"nvidia-smi": answer, "python": python}.items():
        (root / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (root / name).chmod(0o755)

    def install(index=""):
        (root / "calls").write_text("")
        env = ENV | {"PATH": f"{root}:{ENV['PATH']}", "PYTHON": str(root / "python"), "TORCH_INDEX_URL": index}
        result = subprocess.run([root / "launch/install.sh"], env=env, capture_output=True, text=True, check=True)
        calls = (root / "calls").read_text()
        return re.findall(r"--index-url (\w+) torch==[\d.]+(\S*)", calls), "--editable" in calls, result.stderr

    return install


@pytest.mark.parametrize(
    ("driver", "capability", "index", "build", "warning"),
    [
        (None, None, "", "", ""),
        ("580.65.06", "9.0", "", "", ""),
        ("580.65.06", "9.0", "good", "", ""),
        ("535.104.05", "8.0", "good", "+cu126", ""),
        ("580.65.06", "7.0", "good", "+cu126", ""),
        ("535.104.05", "8.0", "bad", "+cu126", "correct TORCH_INDEX_URL"),
        ("470.82.01", "Field compute_cap is not a valid field to query.", "", "", "driver 525 or later"),
        ("570.86.10", "10.0", "", "", "driver 580 or later"),
    ],
)
def test_the_installer_picks_a_torch_for_the_driver(tmp_path, driver, capability, index, build, warning):
    install = installer(tmp_path, driver, capability)
    torches, installed, warnings = install(index)
    assert torches == ([(index, build)] if index else [])
    assert installed and warning in warnings and bool(warnings) == bool(warning)
    assert install(index)[1] == (index == "bad")


def test_the_installers_advice_for_an_old_driver_replaces_torch(tmp_path):
    install = installer(tmp_path, "535.104.05", "8.0")
    torches, installed, warning = install()
    assert not torches and installed and "set TORCH_INDEX_URL to the CUDA 12.6 index" in warning
    assert install() == ([], False, warning)
    assert install("good") == ([("good", "+cu126")], True, "")
    assert install()[::2] == ([], "")


def test_the_slurm_script_asks_for_all_of_a_nodes_memory():
    header = (ROOT / "launch/slurm.sbatch").read_text().partition("\nset -u")[0]
    assert "#SBATCH --mem=0" in header.splitlines()


def test_the_manifest_fits_its_schema_and_names_real_things():
    documents = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "launch/kubernetes.yaml").read_text())}
    for document in documents.values():
        validate(document, "1.31", strict=True)
    job = documents["Job"]["spec"]
    pod = job["template"]["spec"]
    (container,) = pod["containers"]
    env = {each["name"]: each.get("value") for each in container["env"]}
    assert int(env["NNODES"]) == job["completions"] == job["parallelism"]
    assert pod["subdomain"] == documents["Service"]["metadata"]["name"]
    assert env["MASTER_ADDR"] == f"{documents['Job']['metadata']['name']}-0.{pod['subdomain']}"
    assert os.access(ROOT / container["command"][0].removeprefix("/arcring/"), os.X_OK)
    assert Request.parse(container["args"]).flags


def test_the_strong_compute_job_gives_torchrun_the_clusters_variables():
    from torch.distributed.run import parse_args

    job = tomllib.loads((ROOT / "launch/strong-compute.isc").read_text())
    assert job.keys() == {"isc_project_id", "experiment_name", "gpus", "compute_mode", "command"}
    stubs = 'cd() { :; }; source() { :; }; torchrun() { printf "%s\\n" "$@"; }\n'
    cluster = {"NNODES": "2", "N_PROC": "4", "NODE_RANK": "1", "MASTER_ADDR": "head", "MASTER_PORT": "5"}
    words = subprocess.check_output(["bash", "-uc", stubs + job["command"]], env=ENV | cluster, text=True).split()
    parsed = parse_args(words)
    given = [parsed.nnodes, parsed.nproc_per_node, parsed.node_rank, parsed.master_addr, parsed.master_port]
    assert list(map(str, given)) == list(cluster.values()) and parsed.training_script == "arcring.train"
    assert Request.parse(parsed.training_script_args).fresh().saving.save_every_minutes == 1


@pytest.mark.parametrize(
    ("before", "written", "launcher_status", "requeued", "slurm_status", "node_status"),
    [
        (None, "finished", 0, False, 0, 0),
        (None, "stopped", 1, False, 0, 0),
        (None, "preempted", 0, True, 0, 75),
        ("preempted", "preempted", 1, True, 0, 75),
        ("preempted", "failed", 1, False, 1, 1),
        ("preempted", "running", 1, False, 1, 1),
        ("preempted", None, 1, False, 1, 1),
        ("finished", None, 1, False, 1, 1),
        ("finished", None, 0, False, 0, 0),
    ],
)
def test_the_scripts_go_by_the_status_that_this_launch_wrote(
    tmp_path, before, written, launcher_status, requeued, slurm_status, node_status
):
    run = tmp_path / "a run"
    run.mkdir()
    write = f"""echo '{{"state": "{written}", "time": 2}}' > "${{@: -1}}/status.json"\n""" if written else ""
    stubs = dict.fromkeys(["srun", "torchrun"], f"{write}exit {launcher_status}")
    for name, body in (stubs | {"scontrol": f'touch "{tmp_path}/$1"'}).items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    names = "SLURM_JOB_ID SLURM_JOB_NODELIST SLURM_JOB_NUM_NODES SLURM_CPUS_ON_NODE NNODES NODE_RANK"
    env = ENV | dict.fromkeys(names.split(), "1") | {"PATH": f"{tmp_path}:{ENV['PATH']}"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    for script, status in [("slurm.sbatch", slurm_status), ("multinode.sh", node_status)]:
        (run / "status.json").write_text(f'{{"state": "{before}", "time": 1}}' if before else "")
        assert subprocess.run([ROOT / "launch" / script, run], env=env, timeout=60).returncode == status
    assert (tmp_path / "requeue").exists() == requeued
