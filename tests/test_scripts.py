"""The scripts, with a stand-in for Python that installs slowly and prints what it was asked to run."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import CHECKOUT

PYTHON = """#!/bin/sh
case "$1 $2" in
    -I*) exit 1 ;;
    -V*) ;;
    "-m venv") echo venv >> ../calls; mkdir -p "$3/bin" "$3/lib/${0##*/}"; cp "$0" "$3/bin/python" ;;
    "-m pip") sleep "${INSTALL_SECONDS:-0}"; echo pip >> calls; exit "${PIP_STATUS:-0}" ;;
    *) echo run >> calls; echo "$@" ;;
esac
"""
LOCK = Path("my checkout/.venv/installing")


@pytest.fixture(autouse=True)
def checkout(in_own_folder, monkeypatch):
    shutil.copytree(CHECKOUT / "scripts", "my checkout/scripts")
    Path("my checkout/pyproject.toml").touch()
    Path("my checkout/.python-version").write_text("3.98\n")
    Path("bin").mkdir()
    for name in ("bin/python", "bin/python3.98", "bin/python3.99"):
        Path(name).write_text(PYTHON)
        Path(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').resolve()}:{os.environ['PATH']}")


def start(script, *words, **environment):
    path = script if Path(script).exists() else f"my checkout/scripts/{script}"
    return subprocess.Popen(["bash", path, *words], env=os.environ | environment, stdout=subprocess.PIPE, text=True)


def arguments(script, *words, status=0, **environment):
    process = start(script, *words, **environment)
    printed, _ = process.communicate(timeout=60)
    assert process.returncode == status
    return printed.split()


def test_every_script_works_through_links():
    Path("links").mkdir()
    for i, script in enumerate(Path("my checkout/scripts").glob("*/*.sh")):
        Path(f"links/{i}").symlink_to(".." / script)
        Path(f"link{i}").symlink_to(f"links/{i}")
        assert script.stem in arguments(f"link{i}", "1", "1")
    Path("run").symlink_to("my checkout/scripts/run.sh")
    assert "CoOp" in arguments("run", "CoOp", "xd", "1")
    assert list(Path().rglob(".venv")) == [LOCK.parent]


@pytest.mark.parametrize(
    ("words", "environment", "expected"),
    [
        (["coop/base2new.sh", "dtd", "2"], {}, ["--seed=2"]),
        (["coop/base2new.sh", "dtd", "2"], {"SHOTS": "4"}, ["--seed=2", "--shots=4"]),
        (["coop/xd.sh", "3"], {}, ["--seed=3"]),
        (["coop/fewshot.sh", "dtd", "8", "OPTIM.LR", "1"], {"SHOTS": "4"}, ["--shots=8"]),
        (["coop/fewshot.sh", "dtd", "8", "1,2"], {}, ["--seed=1,2", "--shots=8"]),
    ],
)
def test_only_the_shots_and_seed_that_are_given_are_passed(words, environment, expected):
    assert [word for word in arguments(*words, **environment) if word.startswith(("--seed", "--shots"))] == expected


def test_an_empty_seed_is_refused():
    assert arguments("coop/base2new.sh", "dtd", "", status=2) == []


@pytest.mark.parametrize("abandoned", [None, LOCK, LOCK / "other-machine-1"])
def test_first_runs_install_once_and_wait_for_it(abandoned):
    if abandoned:
        LOCK.mkdir(parents=True)
        abandoned.touch()
        os.utime(abandoned, (0, 0))
    runs = [start("coop/xd.sh", seed, INSTALL_SECONDS="0.5") for seed in "123"]
    assert ["--dataset=imagenet" in run.communicate(timeout=60)[0] for run in runs] == [True] * 3
    assert Path("calls").read_text().split() == ["venv", "pip", "run", "run", "run"]
    assert not LOCK.exists()


def test_a_failed_install_frees_the_lock_and_is_done_again():
    arguments("coop/xd.sh", "1", PIP_STATUS="1", status=1)
    assert not LOCK.exists()
    arguments("coop/xd.sh", "1")
    assert Path("calls").read_text().split() == ["venv", "pip", "venv", "pip", "run"]


def test_another_version_of_python_gets_a_new_environment():
    libraries = Path("my checkout/.venv/lib")
    arguments("coop/xd.sh", "1")
    Path("my checkout/.python-version").write_text("3.99\n")
    arguments("coop/xd.sh", "1")
    assert list(libraries.iterdir()) == [libraries / "python3.99"]
    assert Path("calls").read_text().split() == ["venv", "pip", "run"] * 2


def test_a_missing_python_is_named_and_the_old_environment_is_kept(capfd):
    arguments("coop/xd.sh", "1")
    Path("my checkout/.python-version").write_text("3.97\n")
    assert arguments("coop/xd.sh", "1", status=2) == []
    assert "vlprompt needs python3.97" in capfd.readouterr().err
    assert Path("my checkout/.venv/lib/python3.98").is_dir()
    assert not LOCK.exists()


def test_a_new_lock_that_another_run_removes_as_abandoned_is_taken_again():
    """A run that saw the abandoned lock may remove its successor, which is empty for a moment."""
    Path("bin/mkdir").write_text(
        f'#!/bin/sh\n{shutil.which("mkdir")} "$@" || exit\n'
        'case "$1" in */installing) [ -e removed ] || { rmdir "$1"; touch removed; } ;; esac\n'
    )
    Path("bin/mkdir").chmod(0o755)
    assert "--dataset=imagenet" in arguments("coop/xd.sh", "1")
    assert Path("removed").exists()
    assert Path("calls").read_text().split() == ["venv", "pip", "run"]


def test_a_lock_that_cannot_be_written_ends_the_run(capfd):
    Path("bin/touch").write_text("#!/bin/sh\necho No space left on device >&2; exit 1\n")
    Path("bin/touch").chmod(0o755)
    assert arguments("coop/xd.sh", "1", status=2) == []
    assert "No space left" in capfd.readouterr().err
    assert not LOCK.exists()
