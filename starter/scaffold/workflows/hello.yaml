# chainwright run hello "Some text to count."
id: hello
description: Calls a tool and branches on its result. Needs no model.
tasks:
  - id: count
    handler: tools
    tools: {name: words, tool_name: count}
    with: {text: "{{.input}}"}
    eval: "{{.count.words}}"
    transition:
      branches:
        - {operator: gt, when: "0", goto: report}
        - {operator: default, goto: nothing}

  - id: report
    handler: noop
    prompt_template: 'Words: {{int .count.words}}. Most frequent: {{join ", " .count.frequent}}.'

  - id: nothing
    handler: noop
    prompt_template: There are no words in the input.
