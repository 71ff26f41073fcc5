"""Which folders count as copies. No server is needed: each of its starts and stops only opens a new generation."""

import json
import os
import shutil
import subprocess
import time

import pytest

from chainwright.runtime.project import Project
from chainwright.starter.embedded import identity
from chainwright.starter.embedded.identity import copy_reason


@pytest.fixture(autouse=True)
def _own_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


@pytest.fixture
def original(tmp_path):
    project = Project(tmp_path / "original")
    project.state.mkdir(parents=True)
    run_server(project)
    return project


@pytest.fixture
def earlier(tmp_path):
    """A project as a release without identities left it."""
    project = Project(tmp_path / "earlier")
    project.state.mkdir(parents=True)
    (project.state / "embedded.json").write_text(json.dumps({"version": 1, "root": str(project.root)}))
    return project


def run_server(project, stopped=True):
    assert copy_reason(project) is None
    identity.next_generation(project, stopped=stopped)
    # Longer than a tick of the file system's clock.
    time.sleep(0.02)


def copy(project, name, flag="-a"):
    target = project.root.with_name(name)
    subprocess.run(["cp", flag, f"{project.root}/.", target], check=True)
    return Project(target)


def renamed(project, name):
    return Project(project.root.rename(project.root.with_name(name)))


@pytest.mark.parametrize("flag", ["-r", "-a"])
def test_a_copy_is_distinguished_from_its_original(original, flag):
    assert copy_reason(copy(original, "backup", flag)) == f"is a copy of {original.root}"
    assert copy_reason(original) is None


@pytest.mark.parametrize("stopped", [True, False])
def test_a_renamed_project_is_not_a_copy(original, stopped):
    run_server(original, stopped)

    assert copy_reason(renamed(original, "moved")) is None


def test_a_project_whose_old_place_holds_its_backup_is_not_a_copy(original):
    moved = renamed(original, "moved")
    backup = copy(moved, "original")

    assert (copy_reason(moved), "restored" in copy_reason(backup)) == (None, True)


def test_a_stopped_project_that_is_copied_and_deleted_as_between_file_systems_has_moved(original):
    moved = copy(original, "moved")
    shutil.rmtree(original.root)

    assert copy_reason(moved) is None


@pytest.mark.parametrize("stopped", [True, False])
def test_a_backup_stays_a_copy_when_its_original_has_continued_and_is_then_deleted(original, stopped):
    run_server(original, stopped)
    backup = copy(original, "backup")
    if stopped:
        run_server(original)
    shutil.rmtree(original.root)

    assert "is a copy" in copy_reason(backup)


def test_of_a_copy_and_its_renamed_original_only_one_continues(original):
    backup, moved = copy(original, "backup"), renamed(original, "moved")
    run_server(moved)

    assert "is a copy" in copy_reason(backup)


@pytest.mark.parametrize("way", ["over it", "in its place", "the state folder alone"])
@pytest.mark.parametrize("on_this_machine", [True, False])
def test_a_backup_restored_at_the_same_path_is_detected(original, way, on_this_machine, monkeypatch, tmp_path):
    backup = copy(original, "backup")
    run_server(original)
    if not on_this_machine:
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
        monkeypatch.setenv("HOME", str(tmp_path / "other"))

    if way == "over it":
        copy(backup, "original")
    elif way == "in its place":
        shutil.rmtree(original.root)
        renamed(backup, "original")
    else:
        shutil.rmtree(original.state)
        backup.state.rename(original.state)

    assert "restored" in copy_reason(original)


def test_a_database_that_was_restored_by_itself_is_detected(original):
    database = original.state / "server" / "database" / "temporal.db"
    database.parent.mkdir(parents=True)
    identity.next_generation(original, stopped=False)
    database.write_text("today's")
    run_server(original)

    database.write_text("yesterday's")

    assert "restored" in copy_reason(original)


def test_an_adopted_copy_continues_and_its_original_only_once_it_is_adopted_too(original):
    backup = copy(original, "backup")

    identity.adopt(backup)

    run_server(backup)
    assert copy_reason(original) == f"has been replaced by its copy in {backup.root}"
    identity.adopt(original)
    assert (copy_reason(original), copy_reason(backup)) == (None, None)


def test_a_damaged_identity_is_not_taken_for_an_original(original):
    (original.state / "identity.json").write_text("")

    assert "damaged" in copy_reason(original)


def test_a_project_works_without_a_writable_state_folder(original, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    monkeypatch.setenv("HOME", str(tmp_path / "file"))

    run_server(original)

    assert copy_reason(original) is None


def test_an_earlier_releases_project_continues_in_its_place_and_after_a_move(earlier):
    assert copy_reason(earlier) is None
    assert copy_reason(renamed(earlier, "moved")) is None


def test_a_copy_of_an_earlier_releases_project_stays_one_after_it_gets_its_own_ports(earlier):
    backup = copy(earlier, "backup")
    assert "is a copy" in copy_reason(backup)

    identity.record_origin(backup)
    (backup.state / "embedded.json").write_text(json.dumps({"version": 1, "root": str(backup.root)}))

    assert "is a copy" in copy_reason(backup)


def test_an_earlier_releases_backup_that_was_restored_with_its_times_is_detected(earlier):
    os.utime(earlier.state / "embedded.json", (time.time() - 3600,) * 2)

    assert "restored" in copy_reason(earlier)
