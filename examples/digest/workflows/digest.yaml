# chainwright run digest ../../docs --var question="What happens when a worker dies?"
id: digest
description: Answers a question from a folder of documents. Each part is read on its own, and the notes are combined.
token_limit: 100000
tasks:
  - id: find
    tool: documents.find_parts
    with: {folder: "{{.input}}"}

  - id: nothing
    if: "{{empty .find}}"
    fail: There are no text files in {{.input}}.

  # One run for each part, four at a time. A part that fails does not stop the others, and `chainwright retry` reads
  # only the failed ones again.
  - id: take_notes
    map: {workflow: notes, concurrency: 4, on_item_error: collect}

  - id: facts
    set: |-
      {{- range .take_notes}}{{if .ok}}{{$file := .input.file}}{{range .output.facts}}
      {{$file}}: {{.}}
      {{- end}}{{end}}{{end}}

  - id: combine
    if: "{{not (empty .facts)}}"
    llm: "{{.facts}}"
    system: >-
      Answer this question from the notes alone, and name the file behind each claim:
      {{var:question|What do these documents say?}}
    max_tokens: 2000

  # The reader learns what the answer leaves out from the chain, and not from the model.
  - id: report
    set: |
      {{- .combine | default "Nothing that was read bears on the question."}}
      {{- range .take_notes}}{{if not .ok}}
      Not read: {{.input.file}}, part {{.input.part}}
      {{- end}}{{end}}
