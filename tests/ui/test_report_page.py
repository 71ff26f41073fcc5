"""A study's report in a browser."""

import asyncio
import re

from support.evidence import render
from support.study_evidence import study_evidence


async def test_the_report_of_ten_thousand_trials_opens_fits_a_phone_and_prints(tab, tmp_path):
    evidence = await asyncio.to_thread(study_evidence, "UNCERTAINTY", samples=10_000)
    (path := tmp_path / "report.html").write_text(render(evidence), "utf-8")
    await tab.set_viewport_size({"width": 390, "height": 800})
    await tab.goto(path.as_uri())

    assert await tab.locator("details .data tbody tr").count() == 10_000
    assert await tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
    assert await tab.evaluate("document.documentElement.scrollWidth") == 390
    assert 1 <= len(re.findall(rb"/Type /Page\b", await tab.pdf())) <= 3
