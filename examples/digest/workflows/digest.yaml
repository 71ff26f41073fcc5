# chainwright run digest ../../docs --var question="What happens when a worker dies?"
id: digest
description: Answers a question from a folder of documents. Each part is read on its own, and the notes are combined.
token_limit: 100000
tasks:
  - id: find
    handler: tools
    tools: {name: documents, tool_name: find_parts}
    with: {folder: "{{.input}}"}
    eval: "{{len .find}}"
    transition:
      branches:
        - {operator: gt, when: 0, goto: take_notes}
        - {operator: default, goto: nothing}

  # One run for each part, four at a time. A part that fails does not stop the others, and `chainwright retry` reads
  # only the failed ones again.
  - id: take_notes
    handler: map
    map: {workflow: notes, concurrency: 4, on_item_error: collect}
    eval: "{{$facts := 0}}{{range .take_notes}}{{if .ok}}{{$facts = add $facts (len .output.facts)}}{{end}}{{end}}{{$facts}}"
    transition:
      branches:
        - {operator: gt, when: 0, goto: combine}
        - {operator: default, goto: report}

  - id: combine
    handler: chat_completion
    system_instruction: >-
      Answer this question from the notes alone, and name the file behind each claim:
      {{var:question|What do these documents say?}}
    prompt_template: |
      {{- range .take_notes}}{{if .ok}}{{$file := .input.file}}{{range .output.facts}}
      {{$file}}: {{.}}
      {{- end}}{{end}}{{end}}
    execute_config:
      max_tokens: 2000
      retry_policy: {max_attempts: 5, initial_backoff: 2s}
    transition:
      branches:
        - {operator: default, goto: report}

  # The reader learns what the answer leaves out from the chain, and not from the model.
  - id: report
    handler: noop
    prompt_template: |
      {{- if .combine}}{{(last .combine.Messages).Content}}{{else}}Nothing that was read bears on the question.{{end}}
      {{- range .take_notes}}{{if not .ok}}
      Not read: {{.input.file}}, part {{.input.part}}
      {{- end}}{{end}}

  - id: nothing
    handler: raise_error
    prompt_template: There are no text files in {{.input}}.
