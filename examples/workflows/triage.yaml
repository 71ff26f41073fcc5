# CHAINWRIGHT_MODEL=ollama/qwen3:8b chainwright run triage "I was charged twice." --var shop=Acme
id: triage
description: Sorts a support ticket, then drafts a reply to suit it.
tasks:
  - id: sort
    llm: "{{.input}}"
    system: Decide whether this support ticket is about billing, reports a bug, or is something other.
    schema: {enum: [billing, bug, other]}
    cases: {billing: billing, bug: bug, other: hand_over}

  - id: billing
    llm: "{{.input}}"
    system: >-
      You answer billing tickets for {{var:shop|our shop}}. Draft a short reply that asks for the invoice number if it
      is missing. Promise no refund.
    max_tokens: 1000
    next: end

  - id: bug
    llm: "{{.input}}"
    system: >-
      You answer bug reports for {{var:shop|our shop}}. Draft a short reply that asks for whatever is needed to
      reproduce the fault.
    max_tokens: 1000
    next: end

  - id: hand_over
    set: "For a person to answer: {{.input}}"
