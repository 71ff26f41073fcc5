"""`chainwright test`: runs chains on the real engine, with a script in place of models, tools and people.

Start with `runner`, which loads the test files, runs each case in an `environment` and checks the result. During the
run, `fakes` answer from the case's script. `record` turns the `transcript` of a real run into a test.
"""
