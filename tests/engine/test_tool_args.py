"""The `args` of a task that calls one tool."""

from support.builders import chain, task

KIT = """
def register(manager):
    manager.tool(lambda dry_run=False: f"dry run: {dry_run}", name="purge")
"""


async def test_an_arg_that_the_tool_would_not_receive_fails_the_task(project):
    async def run(**args):
        return await project.run(chain(task("use", "tools", tools={"name": "kit", "args": args})), {})

    project.write("tools/kit.py", KIT)
    assert (await run(tool="purge", dry_run="yes")).output == "dry run: yes"
    assert '"dryrun" in tools.args is not a parameter; did you mean "dry_run"?' in (await run(dryrun="yes")).error
