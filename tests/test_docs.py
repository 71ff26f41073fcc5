"""The manual's links and the README's chain."""

import re
import runpy
from pathlib import Path

from support.compiling import compile_source

ROOT = Path(__file__).parents[1]


def test_the_readmes_chain_is_strictly_valid(tmp_path):
    (source,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "reply.yaml").write_text(source)

    assert compile_source(tmp_path / "reply.yaml", strict=True).findings == ()


def test_every_link_in_the_manual_leads_somewhere():
    check_page = runpy.run_path(ROOT / "examples" / "tools" / "markdown.py")["check_page"]
    pages = [
        check_page(page) for page in (ROOT / "README.md", ROOT / "examples" / "README.md", *ROOT.glob("docs/**/*.md"))
    ]

    assert sum(page["links"] for page in pages) > 50
    assert [broken for page in pages for broken in page["broken"]] == []
