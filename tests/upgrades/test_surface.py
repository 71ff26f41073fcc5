"""Programs that were written against a release keep working."""

from pathlib import Path

import pytest
from upgrades.surface import surface

from support.builders import chain, chat, reply_of

RELEASES = sorted((Path(__file__).parent / "samples").glob("*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_no_flag_name_setting_key_or_route_is_gone(release, tmp_path):
    promised = set(release.read_text("utf-8").splitlines())

    assert {"chainwright run --id", "chainwright.starter.Client.start(vars)", "signal .action = approve"} < promised
    assert sorted(promised - surface(tmp_path)) == []


async def test_a_workers_model_still_applies_in_a_kerf_project_whose_command_names_none(project, monkeypatch, tmp_path):
    # No `claude` program can be found, should the default win.
    monkeypatch.setenv("PATH", str(tmp_path))
    project.write(".kerf", "")
    await project.work()
    project.configure(model=None)
    project.model.script({"content": "From the worker's model."})

    assert reply_of(await project.run(chain(chat()))) == "From the worker's model."
