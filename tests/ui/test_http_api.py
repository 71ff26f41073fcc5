"""The HTTP API with no tokens, as a real browser meets it."""

from playwright.async_api import expect

from support.api import serving

ATTEMPTS = """async url => {
    const body = JSON.stringify({workflow: "echo"});
    const json = {"Content-Type": "application/json"};
    await Promise.allSettled([
        fetch(`${url}/runs`, {method: "POST", body, headers: json}),
        fetch(`${url}/runs`, {method: "POST", body, mode: "no-cors"}),
        fetch(`${url}/runs`, {method: "POST", body: new Blob([body]), mode: "no-cors"}),
    ]);
}"""


async def test_the_docs_page_starts_a_run_with_no_network(page, project):
    async with serving(project) as api:
        await page.goto(f"{api.url}/docs#/runs/start_run")
        await page.get_by_role("button", name="Try it out").click()
        await page.locator("textarea").fill('{"workflow": "echo"}')
        await page.locator("button.execute").click()

        await expect(page.locator(".live-responses-table .response .response-col_status")).to_have_text("201")
        assert [run["chain"] for run in await api.get("/runs")] == ["echo"]


async def test_a_page_of_another_origin_neither_starts_nor_cancels_a_run(page, project):
    async with serving(project) as api, serving(project) as elsewhere:
        run = await api.start("echo")
        await page.goto(f"{elsewhere.url}/docs")

        await page.evaluate(ATTEMPTS, api.url)
        async with page.expect_response(f"{api.url}/runs/{run}/cancel") as cancel:
            await page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'})", f"{api.url}/runs/{run}/cancel")

        assert (await cancel.value).status == 403
        assert [each["id"] for each in await api.get("/runs")] == [run]
