# CHAINWRIGHT_MODEL=ollama/qwen3:8b chainwright run triage "I was charged twice." --var shop=Acme
id: triage
description: Sorts a support ticket, then drafts a reply to suit it.
tasks:
  - id: sort
    handler: route
    system_instruction: Decide whether this support ticket is about billing, reports a bug, or is something other.
    execute_config:
      retry_policy: &patient {max_attempts: 3, initial_backoff: 1s}
    transition:
      branches:
        - {operator: equals, when: billing, goto: billing}
        - {operator: equals, when: bug, goto: bug}
        - {operator: equals, when: other, goto: hand_over}
        - {operator: default, goto: hand_over}

  - id: billing
    handler: chat_completion
    system_instruction: >-
      You answer billing tickets for {{var:shop|our shop}}. Draft a short reply that asks for the invoice number if it
      is missing. Promise no refund.
    execute_config: &brief {max_tokens: 1000, retry_policy: *patient}

  - id: bug
    handler: chat_completion
    system_instruction: >-
      You answer bug reports for {{var:shop|our shop}}. Draft a short reply that asks for whatever is needed to
      reproduce the fault.
    execute_config: *brief

  - id: hand_over
    handler: noop
    prompt_template: "For a person to answer: {{.input}}"
