id: propose-wings
description: The proposer of size-wing. A model suggests wings; the study simulates them and picks the winner.
tasks:
  - id: propose
    system: You size the wing of a light aircraft. A larger wing stalls more slowly, and has more drag.
    llm: |-
      Goal: {{.input.objective}}
      Ranges: {{.input.vary}}
      Trials so far: {{.input.trials}}
      Refused from your last reply: {{.input.refused}}
      Propose up to three new wings.
    schema:
      type: array
      items:
        type: object
        properties: {wing_area_m2: {type: number}, aspect_ratio: {type: number}}
        required: [wing_area_m2, aspect_ratio]
        additionalProperties: false
