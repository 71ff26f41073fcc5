id: notes
description: Notes what one part of a document says about the question. Its input is {"file", "part"}.
tasks:
  - id: read
    handler: tools
    tools: {name: documents, tool_name: read_part}
    transition:
      branches:
        - {operator: default, goto: note}

  - id: note
    handler: extract
    system_instruction: >-
      List the facts in this text that help to answer the question, each as one sentence, or none if there are none.
      The question: {{var:question|What do these documents say?}}
    execute_config:
      max_tokens: 1000
      retry_policy: {max_attempts: 5, initial_backoff: 2s, jitter: 0.5}
    extract:
      schema:
        type: object
        properties:
          facts: {type: array, items: {type: string}, maxItems: 5}
        required: [facts]
        additionalProperties: false
    retry_on_failure: 1
