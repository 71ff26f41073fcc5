# chainwright run check-links ../docs
id: check-links
description: Checks the local links in a folder of Markdown, a page at a time. Needs no model.
tasks:
  - id: find
    handler: tools
    tools: {name: markdown, tool_name: find_pages}
    with: {folder: "{{.input}}"}      # `with` computes a tool's arguments,
    eval: "{{len .find.pages}}"       # and `eval` what the branches test.
    transition:
      branches:
        - {operator: gt, when: 0, goto: check}
        - {operator: default, goto: nothing}

  - id: check
    handler: tools
    tools: {name: markdown, tool_name: check_page}
    with:
      page: "{{first (.tally.left | default .find.pages)}}"
    eval: "{{.check.page}}"
    transition:
      branches:
        - {operator: default, goto: tally}

  # A task can read its own last output, so this one carries the totals around the loop.
  - id: tally
    handler: noop
    with:
      left: "{{rest (.tally.left | default .find.pages)}}"
      pages: "{{add1 (.tally.pages | default 0)}}"
      links: "{{add (.tally.links | default 0) .check.links}}"
      broken: "{{concat (.tally.broken | default list) .check.broken}}"
    eval: "{{len .tally.left}}"
    transition:
      branches:
        - {operator: le, when: 0, goto: report}
        # The counter ends the loop after 500 pages, whatever the folder holds.
        - {operator: edge_traversed_at_least, edge: check->tally, when: 500, goto: report}
        - {operator: default, goto: check}

  - id: report
    handler: noop
    prompt_template: |
      {{- with .tally -}}
      Pages: {{int .pages}}. Local links: {{int .links}}. Broken: {{len .broken}}.
      {{- range .broken}}
      {{.page}}: {{.link}} ({{.why}})
      {{- end}}
      {{- if .left}}
      Pages not checked: {{len .left}}.
      {{- end}}
      {{- end}}

  - id: nothing
    handler: raise_error
    prompt_template: There are no Markdown files in {{.input}}.
