"""`chainwright test`: runs chains on the real engine, with a script in place of models, tools and people.

Start with `runner`, which loads the test files and runs each case in an `environment`. There `fakes` answer from the
case's `script`, and `assertions` compares the result with `expect`. `record` turns a real run into a test.
"""
