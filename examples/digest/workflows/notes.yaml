id: notes
description: Notes what one part of a document says about the question.
input: {type: object, required: [file, part]}
tasks:
  - id: read
    tool: documents.read_part

  - id: note
    llm: "{{.read}}"
    system: >-
      List the facts in this text that help to answer the question, each as one sentence, or none if there are none.
      The question: {{var:question|What do these documents say?}}
    max_tokens: 1000
    schema:
      type: object
      properties:
        facts: {type: array, items: {type: string}, maxItems: 5}
      required: [facts]
      additionalProperties: false
