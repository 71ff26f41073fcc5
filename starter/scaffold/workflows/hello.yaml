# yaml-language-server: $schema=../schemas/chain.schema.json
# chainwright run hello "Some text to count."
id: hello
description: Calls a tool and reports its result. Needs no model.
tasks:
  - id: count
    tool: words.count
    with: {text: "{{.input}}"}

  - id: nothing
    if: "{{eq .count.words 0}}"
    set: There are no words in the input.
    next: end

  - id: report
    set: 'Words: {{.count.words}}. Most frequent: {{join ", " .count.frequent}}.'
