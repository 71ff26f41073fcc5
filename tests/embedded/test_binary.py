import hashlib
import io
import json
import socket
import tarfile
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit

import pytest

from chainwright.runtime.settings import Settings
from chainwright.schemas.errors import UnavailableError
from chainwright.starter.embedded.binary import fetch, find_binary, from_channel, temporal_binary


@pytest.fixture(autouse=True)
def bare_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home" / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("CHAINWRIGHT_TEMPORAL_BINARY", raising=False)


@pytest.fixture
def channel(tmp_path):
    """A conda channel on disk, whose programs hold their version."""
    folder = tmp_path / "channel" / "noarch"
    folder.mkdir(parents=True)
    packages = {}
    for version in ("1.6.1", "1.7.0", "2.0.0"):
        index = {"name": "temporalio-cli", "version": version, "build": "0", "build_number": 0, "subdir": "noarch"}
        paths = {"paths_version": 1, "paths": [{"_path": "bin/temporal", "path_type": "hardlink"}]}
        files = {"bin/temporal": version, "info/index.json": json.dumps(index), "info/paths.json": json.dumps(paths)}
        package = folder / f"temporalio-cli-{version}-0.tar.bz2"
        with tarfile.open(package, "w:bz2") as archive:
            for name, text in files.items():
                entry = tarfile.TarInfo(name)
                entry.size, entry.mode = len(text), 0o755
                archive.addfile(entry, io.BytesIO(text.encode()))
        packages[package.name] = index | {"sha256": hashlib.sha256(package.read_bytes()).hexdigest()}
    (folder / "repodata.json").write_text(json.dumps({"packages": packages}))
    return {"the channel": from_channel(folder.parent.as_uri())}


def program(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("#!/bin/sh\n")
    file.chmod(0o755)
    return file


def broken_download(prefix, scratch):
    program(prefix / "bin" / "temporal")
    raise RuntimeError("connection reset by http://ann:hunter2@proxy.invalid")


def test_looking_for_the_program_fetches_nothing(tmp_path):
    assert find_binary(Settings()) is None
    assert not (tmp_path / "home").exists()


def test_the_setting_wins_over_the_path_and_the_path_over_the_cache(tmp_path, channel):
    cached = fetch(channel, print)
    assert temporal_binary(Settings(), pytest.fail) == cached

    on_path = program(tmp_path / "bin" / "temporal")
    assert temporal_binary(Settings(), pytest.fail) == on_path

    configured = program(tmp_path / "home" / "mine")
    assert temporal_binary(Settings(temporal_binary="~/mine"), pytest.fail) == configured


def test_a_wrong_setting_is_an_error_even_with_another_program_installed(tmp_path):
    program(tmp_path / "bin" / "temporal")

    with pytest.raises(UnavailableError, match=r"temporal_binary: .*missing.*Correct the setting"):
        temporal_binary(Settings(temporal_binary=tmp_path / "missing"), pytest.fail)


def test_fetches_at_the_same_time_download_the_tested_release_once(channel):
    announced = []

    with ThreadPoolExecutor(4) as threads:
        versions = list(threads.map(lambda _: fetch(channel, announced.append).read_text(), range(4)))

    assert versions == ["1.7.0"] * 4
    assert len(announced) == 1


@pytest.mark.usefixtures("channel")
def test_the_download_goes_through_the_users_proxy(tmp_path, monkeypatch):
    class Proxy(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return f"{tmp_path}{urlsplit(path).path}"

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy, socket.socket() as closed_port:
        Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{proxy.server_port}")
        for name in ("NO_PROXY", "no_proxy", "http_proxy"):
            monkeypatch.delenv(name, raising=False)

        fetched = fetch({"remote": from_channel(f"http://127.0.0.1:{closed_port.getsockname()[1]}/channel")}, print)
        proxy.shutdown()

    assert fetched.read_text() == "1.7.0"


def test_the_next_installer_is_tried_and_gets_nothing_from_the_broken_one(channel):
    assert fetch({"first": broken_download} | channel, print).read_text() == "1.7.0"


def test_what_a_killed_fetch_left_is_cleared(channel):
    cache = fetch(channel, print).parents[1]
    partial = cache.with_name(f"{cache.name}.partial")
    (partial / "scratch").mkdir(parents=True)
    cache.rename(partial / "prefix")
    (partial / "prefix" / "bin" / "temporal").write_text("1.")

    assert find_binary(Settings()) is None
    assert fetch(channel, print).read_text() == "1.7.0"
    assert not partial.exists()


def test_a_failed_fetch_gives_each_reason_and_the_fix_but_no_password(tmp_path):
    installers = {"first": broken_download, "second": from_channel((tmp_path / "nowhere").as_uri())}

    with pytest.raises(UnavailableError, match=r"(?s)first: connection reset.*second: .*put it on PATH") as raised:
        fetch(installers, print)

    assert "hunter2" not in str(raised.value)
    assert find_binary(Settings()) is None
