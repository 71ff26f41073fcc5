# chainwright run check-links ../docs
id: check-links
description: Checks the local links in a folder of Markdown, a page at a time. Needs no model.
tasks:
  - id: find
    tool: markdown.find_pages
    with: {folder: "{{.input}}"}

  - id: nothing
    if: "{{empty .find.pages}}"
    fail: There are no Markdown files in {{.input}}.

  - id: check
    tool: markdown.check_page
    with: {page: "{{first (.tally.left | default .find.pages)}}"}
    print: "{{.check.page}}"
    max_visits: 500

  # A task can read its own last output, so this one carries the totals around the loop.
  - id: tally
    set:
      left: "{{rest (.tally.left | default .find.pages)}}"
      pages: "{{add1 (.tally.pages | default 0)}}"
      links: "{{add (.tally.links | default 0) .check.links}}"
      broken: "{{concat (.tally.broken | default list) .check.broken}}"
    switch: "{{or (empty .tally.left) (eq .tally.pages 500)}}"
    cases: {true: report, false: check}

  - id: report
    set: |
      {{- with .tally -}}
      Pages: {{.pages}}. Local links: {{.links}}. Broken: {{len .broken}}.
      {{- range .broken}}
      {{.page}}: {{.link}} ({{.why}})
      {{- end}}
      {{- if .left}}
      Pages not checked: {{len .left}}.
      {{- end}}
      {{- end}}
