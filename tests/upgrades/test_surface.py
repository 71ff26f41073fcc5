"""Programs that were written against a release keep working."""

from pathlib import Path

import pytest
from upgrades.surface import surface

RELEASES = sorted((Path(__file__).parent / "samples").glob("*.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)
def test_no_flag_name_setting_key_or_route_is_gone(release, tmp_path):
    promised = set(release.read_text("utf-8").splitlines())

    assert {"chainwright run --id", "chainwright.starter.Client.start(vars)", "signal .action = approve"} < promised
    assert sorted(promised - surface(tmp_path)) == []
