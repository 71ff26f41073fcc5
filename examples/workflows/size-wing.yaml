# CHAINWRIGHT_MODEL=ollama/qwen3:8b chainwright run size-wing '{"mass_kg": 1100, "max_stall_m_s": 25}' --input-type json
id: size-wing
description: A model proposes a wing, a simulation judges it, for at most five rounds; then an operator signs off.
tasks:
  - id: propose
    handler: chat_completion
    system_instruction: >-
      You size the wing of a light aircraft. Reply with one JSON object and nothing else, such as
      {"wing_area_m2": 16, "aspect_ratio": 7.5}. Keep the wing as small as the goal allows.
    prompt_template: |-
      The aircraft weighs {{.input.mass_kg}} kg and must stall at no more than {{.input.max_stall_m_s}} m/s.
      {{with .lesson}}{{.}}{{end}}
    execute_config:
      max_tokens: 2000
      retry_policy: {max_attempts: 3}
    transition:
      branches:
        - {operator: default, goto: wing}

  # A reply with no JSON in it gives zeros, which the simulation refuses like any other impossible wing.
  - id: wing
    handler: noop
    with: >-
      {{merge (pick ((last .propose.Messages).Content | regexFind "\\{[^{}]*\\}" | fromJson | default dict)
      "wing_area_m2" "aspect_ratio") (dict "wing_area_m2" 0 "aspect_ratio" 0)}}
    transition:
      branches:
        - {operator: default, goto: fly}

  - id: fly
    handler: simulate
    with:
      objective: Judge a proposed wing.
      domain: AERONAUTICS
      inputs:
        mass_kg: "{{.input.mass_kg}}"
        wing_area_m2: "{{.wing.wing_area_m2}}"
        aspect_ratio: "{{.wing.aspect_ratio}}"
    transition:
      on_failure: lesson
      branches:
        - {operator: equals, when: completed, goto: margin}
        - {operator: default, goto: lesson}

  - id: margin
    handler: noop
    eval: "{{subf .input.max_stall_m_s .fly.outputs.stall_speed_m_s}}"
    transition:
      branches:
        - {operator: ge, when: 0, goto: sign_off}
        - {operator: default, goto: lesson}

  - id: lesson
    handler: noop
    prompt_template: >-
      Your last proposal, {{toJson .wing}},
      {{if not .fly.status}}was refused: {{.fly_error}}
      {{- else if eq .fly.status "COMPLETED"}}stalls at {{printf "%.1f" .fly.outputs.stall_speed_m_s}} m/s.
      {{- else}}does not fly: {{.fly.reason}}{{end}}
    print: "{{.lesson}}"
    transition:
      branches:
        - {operator: edge_traversed_at_least, edge: lesson->propose, when: 4, goto: give_up}
        - {operator: default, goto: propose}

  - id: sign_off
    handler: approval
    input_var: wing
    approval:
      question: >-
        This wing stalls at {{printf "%.1f" .fly.outputs.stall_speed_m_s}} m/s and needs
        {{printf "%.0f" .fly.outputs.power_required_w}} W to cruise. Accept it?
      editable: false  # An edited wing would not have been simulated.
    transition:
      branches:
        - {operator: equals, when: approved, goto: end}
        - {operator: default, goto: give_up}

  - id: give_up
    handler: raise_error
    prompt_template: "No wing was accepted. The last proposal was {{toJson .wing}}."
