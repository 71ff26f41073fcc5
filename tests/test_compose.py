"""docker-compose.yml as Compose itself reads it, and its script against a real server. No container is run."""

import asyncio
import json
import os
import re
import subprocess
from datetime import timedelta
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from chainwright.activities.models.providers import BUILT_IN_PROVIDERS
from chainwright.runtime.temporal.client import TemporalTarget, connect, has_search_attributes
from chainwright.starter.embedded.server import DYNAMIC_CONFIG

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[1]


async def install_compose(folder):
    import rattler
    from rattler.networking import RetryMiddleware

    client = rattler.Client([RetryMiddleware(3)], timeout=900)
    gateway = rattler.Gateway(cache_dir=folder / "index", client=client)
    virtual = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], ["docker-compose >=2"], gateway=gateway, virtual_packages=virtual)
    await rattler.install(
        records, folder / "prefix", cache_dir=folder, client=client, execute_link_scripts=False, show_progress=False
    )
    return folder / "prefix" / "bin" / "docker-compose"


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose")
    command = [asyncio.run(install_compose(folder)), "--env-file=/dev/null", "--profile=api", "config", "--format=json"]
    environment = {"HOME": str(folder), "OPENAI_API_KEY": "a-key", "CHAINWRIGHT_ENCRYPTION_KEYS": "own-key"}
    read = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (read.returncode, read.stderr) == (0, "")
    return json.loads(read.stdout)["services"]


def test_the_worker_is_passed_each_provider_s_address_with_its_key(services):
    variables = {
        name for source in BUILT_IN_PROVIDERS.values() for name in (source.url_variable, *source.key_variables) if name
    }
    assert variables <= services["worker"]["environment"].keys()


def test_the_cluster_is_pinned_on_loopback_checked_and_agrees_with_the_host_s_commands(services):
    images = [service["image"] for service in services.values() if "build" not in service]
    images += re.findall(r"(?m)^FROM (\S+)", (ROOT / "Dockerfile").read_text())
    assert [image for image in images if not re.search(r":\d+\.\d+", image)] == []
    assert services["temporal"]["image"].split(":")[1] == services["temporal-schema"]["image"].split(":")[1]

    ports = {name: service.get("ports", []) for name, service in services.items()}
    assert {port["host_ip"] for each in ports.values() for port in each} == {"127.0.0.1"}
    assert (ports["worker"], ports["postgres"], services["worker"]["deploy"]["replicas"]) == ([], [], 2)

    waits = [each for service in services.values() for each in service.get("depends_on", {}).items()]
    jobs = {name for name, wait in waits if wait["condition"] == "service_completed_successfully"}
    assert {name for name, service in services.items() if "healthcheck" not in service} == jobs
    assert {services[name]["user"] for name in ("worker", "api")} == {"1000:1000"}
    assert [name for name, each in services.items() if "a-key" in each.get("environment", {}).values()] == ["worker"]

    shell = subprocess.run(["/bin/sh", "-c", ". deploy/host.sh; env"], cwd=ROOT, env={}, capture_output=True, text=True)
    host, worker = dict(line.split("=", 1) for line in shell.stdout.splitlines()), services["worker"]["environment"]
    for name in ("CHAINWRIGHT_STORE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        assert host[name] == worker[name] == services["api"]["environment"][name]
    for name in ("TEMPORAL_ADDRESS", "AWS_ENDPOINT_URL", "OTEL_EXPORTER_OTLP_ENDPOINT"):
        service, inside = worker[name].removeprefix("http://").split(":")
        assert (host[name].rpartition(":")[2], int(inside)) in [(p["published"], p["target"]) for p in ports[service]]


def test_the_ui_is_given_the_codec_s_port_and_the_codec_no_key(services):
    (port,) = services["codec"]["ports"]

    assert services["temporal-ui"]["environment"]["TEMPORAL_CODEC_ENDPOINT"] == f"http://127.0.0.1:{port['published']}"
    assert f"--port={port['target']}" in services["codec"]["command"]
    keys = [services[name]["environment"]["CHAINWRIGHT_ENCRYPTION_KEYS"] for name in ("worker", "codec")]
    assert keys == ["own-key", ""]


def test_the_server_s_settings_are_ones_that_the_embedded_server_runs_with():
    settings = YAML(typ="safe").load(ROOT / "deploy" / "dynamic-config.yaml")

    assert settings == {name: [{"value": DYNAMIC_CONFIG[name]}] for name in settings} != {}


async def test_the_namespace_script_registers_our_attributes_and_a_long_retention_and_can_run_again(own_temporal):
    variables = {"TEMPORAL_ADDRESS": own_temporal.address, "TEMPORAL_NAMESPACE": "fresh"}
    variables |= {"PATH": f"{own_temporal.binary.parent}{os.pathsep}{os.defpath}", "HOME": str(own_temporal.folder)}

    for _ in range(2):
        ran = subprocess.run(["/bin/sh", ROOT / "deploy/namespace.sh"], env=variables, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr

    client = await connect(TemporalTarget(own_temporal.address, "fresh"))
    described = await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace="fresh"))
    assert described.config.workflow_execution_retention_ttl.ToTimedelta() == timedelta(days=3650)
    assert await has_search_attributes(client)
