"""A store that is misconfigured, unsafe or gone is refused before a run can be harmed."""

import hashlib
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import obstore
import pytest

from chainwright.runtime.project import Project
from chainwright.runtime.settings import load_settings
from chainwright.runtime.store import DamagedValueError, StoreUnavailableError
from chainwright.schemas import RefusedError


@contextmanager
def fake_s3(ignores=()):
    """Serve a bucket that ignores some conditions, and an IAM role. Yield the address and each request's headers."""
    objects, requests = {}, []
    role = {"AccessKeyId": "ROLEKEY", "SecretAccessKey": "s", "Token": "t", "Expiration": "2999-01-01T00:00:00Z"}

    class Handler(BaseHTTPRequestHandler):
        def serve(self):
            body, stored = self.rfile.read(int(self.headers.get("content-length", 0))), objects.get(self.path)
            requests.append(self.headers)
            conditions = {name: self.headers.get(name) for name in {"if-match", "if-none-match"} - set(ignores)}
            status = 200
            if self.path.startswith("/latest/"):
                stored = json.dumps(role).encode() if self.path.endswith("/role") else b"role"
            elif self.command == "POST":
                stored = b"<DeleteResult><Deleted><Key>a</Key></Deleted></DeleteResult>"
            elif self.command != "PUT":
                status = 404 if stored is None else 200
            elif (conditions.get("if-none-match") and stored) or conditions.get("if-match") not in (None, tag(stored)):
                status = 412
            else:
                stored = objects[self.path] = body
            self.send_response(status)
            self.send_header("ETag", tag(stored))
            self.send_header("Last-Modified", self.date_time_string())
            self.send_header("Content-Length", str(len(stored or b"")))
            self.end_headers()
            self.wfile.write(stored or b"")

        do_GET = do_PUT = do_POST = serve  # noqa: N815

        def log_message(self, *_):
            pass

    def tag(content):
        return f'"{hashlib.sha256(content or b"").hexdigest()}"'

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


@pytest.fixture
def point_at(monkeypatch):
    def point_at(address, **more):
        """Point every address at the test's own server, including the metadata address."""
        metadata = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": address, "AWS_METADATA_ENDPOINT": address}
        for name, value in {
            "CHAINWRIGHT_STORE": "s3://bucket/a",
            "AWS_ENDPOINT_URL": address,
            **metadata,
            **more,
        }.items():
            monkeypatch.setenv(name, value)

    return point_at


@pytest.mark.parametrize(
    "keys", [{}, {"AWS_ACCESS_KEY_ID": "half"}, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}]
)
def test_without_keys_nothing_is_asked_of_any_server(open_store, point_at, keys):
    with fake_s3() as (address, requests):
        point_at(address, **keys)
        with pytest.raises(RefusedError, match=r"needs AWS_ACCESS_KEY_ID.*store_instance_credentials"):
            open_store()

    assert requests == []


def test_the_machines_role_is_used_on_request(open_store, point_at):
    with fake_s3() as (address, requests):
        point_at(address, CHAINWRIGHT_STORE_INSTANCE_CREDENTIALS="true")

        assert open_store().id == open_store().id
    assert "Credential=ROLEKEY/" in requests[-1]["authorization"]


@pytest.mark.parametrize("ignored", ["if-match", "if-none-match"])
def test_a_server_that_ignores_a_condition_is_refused(open_store, point_at, ignored):
    with fake_s3([ignored]) as (address, _):
        point_at(address, AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")
        with pytest.raises(RefusedError, match="does not honour conditional writes"):
            open_store()


def test_a_server_that_is_down_is_named_in_one_line(open_store, point_at):
    with fake_s3() as (address, _):
        point_at(address, AWS_ACCESS_KEY_ID="key", AWS_SECRET_ACCESS_KEY="secret")

    with pytest.raises(StoreUnavailableError, match=r"^[^\n]*s3://bucket/a: connection refused; check [^\n]*$"):
        open_store()


@pytest.mark.parametrize("address", ["gs://bucket/a", "s3://", "s3://bucket/../a", "s3://bucket//a", "s3://u:p@bucket"])
def test_an_address_that_is_not_a_bucket_is_refused(tmp_path, address):
    (tmp_path / "chainwright.toml").write_text(f'store = "{address}"')

    with pytest.raises(RefusedError, match=r"chainwright.toml: store: write a folder, or s3://"):
        load_settings(Project(tmp_path))


@pytest.mark.long
def test_a_wrong_secret_is_named_and_not_shown(bucket, open_store, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-right-one")

    with pytest.raises(StoreUnavailableError, match="check AWS_ACCESS_KEY_ID") as refusal:
        open_store()
    assert "not-the-right-one" not in str(refusal.value)


@pytest.mark.long
async def test_a_damaged_object_is_refused_and_fixed_by_storing_it_again(bucket, open_store):
    store = open_store()
    digest = await store.put(b"value")
    obstore.put(bucket, f"values/{digest[:2]}/{digest}", b"valve")

    with pytest.raises(DamagedValueError, match=f"{os.environ['CHAINWRIGHT_STORE']}/values/.* is damaged"):
        await store.get(digest)
    await store.put(b"value")
    assert await store.get(digest) == b"value"


async def test_in_a_store_that_has_lost_its_data_no_call_looks_new(backend, open_store, request, tmp_path):
    store = open_store()
    digest = await store.put(b"value")
    async with store.claim("run", "call") as claim:
        await claim.finish(b"paid")
    if backend == "folder":
        store.folder.rename(tmp_path / "unmounted")
        store.folder.mkdir()
    else:
        bucket = request.getfixturevalue("bucket")
        obstore.delete(bucket, [each["path"] for each in obstore.list(bucket).collect()])

    with pytest.raises(StoreUnavailableError, match="is gone"):
        async with store.claim("run", "call"):
            pass
    with pytest.raises(StoreUnavailableError, match="is gone"):
        await store.get(digest)


async def test_a_live_file_is_replaced_and_removed(backend, open_store):
    store = open_store()
    for text in (b"", b"Hel", b"Hello", None):
        await store.put_live("note", text)

        assert await open_store().get_live("note", 60) == text
