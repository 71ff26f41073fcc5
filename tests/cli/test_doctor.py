async def test_doctor_shows_the_namespaces_retention(cli):
    checks = {check["subject"]: check for check in (await cli("doctor", "--json")).json}

    assert "keeps an ended run for 1 day;" in checks["retention"]["detail"]


async def test_doctor_names_a_broken_tools_file_once_and_without_a_traceback(alone):
    (alone.folder / "tools").mkdir()
    (alone.folder / "tools" / "broken.py").write_text("print('loading')\nimport not_installed\n")

    ended = await alone("doctor", code=1)

    assert "tools/broken.py:2" in ended.out
    assert (ended.err, "loading" in ended.out) == ("", False)
