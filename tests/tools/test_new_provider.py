"""The tool provider in docs/extending.md, added with one file and one line, works in a real run."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing

from support.extending import example_blocks, extended_package
from support.project import kill

HEADING = "Add a tool provider"


async def test_a_chain_calls_a_tool_of_the_new_kind(project, tmp_path_factory):
    project.write("workflows/lookup.yaml", example_blocks(HEADING)["workflows/lookup.yaml"])
    project.write("queries/customer.sql", "SELECT name, plan FROM customers WHERE email = :email")
    with closing(sqlite3.connect(project.root / "data.db")) as database:
        database.execute("CREATE TABLE customers AS SELECT 'ada@example.com' AS email, 'Ada' AS name, 'pro' AS plan")
    environment = os.environ | extended_package(tmp_path_factory.mktemp("site"), HEADING)

    # The harness forks its workers from a process that has already imported the unextended package.
    worker = subprocess.Popen([sys.executable, "-P", "-m", "chainwright.worker"], cwd=project.root, env=environment)
    try:
        record = await project.result(await project.client.start("lookup", ""))
    finally:
        kill(worker)

    assert (record.output, record.warnings) == ([{"name": "Ada", "plan": "pro"}], ())
