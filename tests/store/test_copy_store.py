import json
import os

import pytest
from upgrades.test_migration import check_content
from upgrades.version_1 import write_store

from chainwright.runtime.encryption import KEYS_VARIABLE
from chainwright.runtime.store import Store
from support.command import Command

pytestmark = pytest.mark.long


@pytest.mark.parametrize("version", [1, 2])
async def test_a_folder_of_either_format_is_copied_to_a_bucket(bucket, open_store, tmp_path, monkeypatch, version):
    monkeypatch.setenv(KEYS_VARIABLE, "ab" * 32)
    digests = write_store(folder := tmp_path / "shared")
    if version == 2:
        Store(folder)
    header, url = (folder / "store.json").read_bytes(), os.environ["CHAINWRIGHT_STORE"]
    environment = {"CHAINWRIGHT_STORE": str(folder), KEYS_VARIABLE: ""}

    await Command(tmp_path)("copy-store", url, **environment)

    await check_content(open_store(), digests)
    assert json.loads(await open_store().backend.read("calls/run/finished.claim"))["starts"] == 2
    assert (folder / "store.json").read_bytes() == header
    assert "holds a store already" in (await Command(tmp_path)("copy-store", url, code=2, **environment)).err


async def test_a_copy_is_refused_during_a_call_and_for_a_bad_source_or_target(bucket, tmp_path):
    url, folder = os.environ["CHAINWRIGHT_STORE"], tmp_path / "shared"

    async def refusal(target, source):
        return (await Command(tmp_path)("copy-store", target, code=2, CHAINWRIGHT_STORE=str(source))).err

    assert "there is no value store" in await refusal(url, folder)
    assert "s3://BUCKET/PREFIX" in await refusal("elsewhere", folder)
    assert "set `store` to the folder" in await refusal(url, url)
    async with Store(folder).claim("run", "call"):
        assert "stop every worker" in await refusal(url, folder)
