"""The HTTP API with no tokens, as a real browser meets it."""

from playwright.async_api import expect

from support.api import serving
from support.project import until

ATTEMPTS = """async url => {
    const body = JSON.stringify({workflow: "echo"});
    const json = {"Content-Type": "application/json"};
    await Promise.allSettled([
        fetch(`${url}/runs`, {method: "POST", body, headers: json}),
        fetch(`${url}/runs`, {method: "POST", body, mode: "no-cors"}),
        fetch(`${url}/runs`, {method: "POST", body: new Blob([body]), mode: "no-cors"}),
    ]);
}"""


async def test_the_docs_page_is_true_for_the_project_and_its_example_starts_a_run(page, project):
    async with serving(project) as api:
        await page.goto(f"{api.url}/docs#/runs/start_run")
        await expect(page.locator(".info")).to_contain_text("none is needed")
        await expect(page.get_by_role("button", name="Authorize")).to_have_count(0)
        await page.get_by_role("button", name="Try it out").click()
        await page.locator("button.execute").click()

        await expect(page.locator(".live-responses-table .response .response-col_status")).to_have_text("201")
        assert [run["chain"] for run in await until(lambda: api.get("/runs"))] == ["ask"]

        api.token()
        await page.reload()
        await expect(page.locator(".info")).to_contain_text("needs a token with the role approve")
        await expect(page.get_by_role("button", name="Authorize", exact=True)).to_be_visible()


async def test_a_page_of_another_origin_neither_starts_nor_cancels_a_run(page, project):
    async with serving(project) as api, serving(project) as elsewhere:
        run = await api.start("echo")
        await page.goto(f"{elsewhere.url}/docs")

        await page.evaluate(ATTEMPTS, api.url)
        async with page.expect_response(f"{api.url}/runs/{run}/cancel") as cancel:
            await page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'})", f"{api.url}/runs/{run}/cancel")

        assert (await cancel.value).status == 403
        assert [each["id"] for each in await until(lambda: api.get("/runs"))] == [run]
