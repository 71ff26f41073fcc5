"""The manual's links, the README's chain and the tutorial."""

import re
import runpy
from pathlib import Path

from chainwright.runtime.project import Project
from support.compiling import compile_source
from support.project import until

ROOT = Path(__file__).parents[1]


def test_the_readmes_chain_is_strictly_valid(tmp_path):
    (source,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "reply.yaml").write_text(source)

    assert compile_source(tmp_path / "reply.yaml", strict=True).findings == ()


def test_every_link_in_the_manual_leads_somewhere():
    check_page = runpy.run_path(ROOT / "examples" / "tools" / "markdown.py")["check_page"]
    pages = [
        check_page(page)
        for page in (
            ROOT / "README.md",
            ROOT / "CHANGELOG.md",
            ROOT / "examples" / "README.md",
            *ROOT.glob("docs/**/*.md"),
        )
    ]

    assert sum(page["links"] for page in pages) > 50
    assert [broken for page in pages for broken in page["broken"]] == []


async def test_the_tutorials_chains_refund_an_order_once_it_is_approved(project):
    tutorial = (ROOT / "docs/tutorial.md").read_text("utf-8")
    files = {
        name: project.write(name, text) for name, text in re.findall(r"```\w+\n# (\S+)\n(.*?)```", tutorial, re.DOTALL)
    }
    project.model.script({"content": '{"number": "A-17"}'})
    assert compile_source(files["workflows/ticket.yaml"], strict=True, project=Project(project.root)).findings == ()

    run = await project.start("ticket", "My order A-17 leaks.")
    (ask,) = await until(project.client.approvals)
    assert (ask.question, (project.root / "refunds.log").exists()) == ("Refund the espresso machine?", False)
    await project.client.answer(ask.id, "approve")

    assert f"```text\n{(await project.result(run)).output}\n```" in tutorial
    assert (project.root / "refunds.log").read_text().count("A-17") == 1
