# chainwright run safe-to-touch '{"from_c": 100, "seconds": 100}' --input-type json
id: safe-to-touch
description: Computes how far a part cools, to a millionth of a degree, and has an engineer sign the number off.
tasks:
  - id: cool
    handler: simulate
    with:
      objective: "Find the temperature of a part {{.input.seconds}} s after it was at {{.input.from_c}} °C."
      domain: SCIENTIFIC_DISCOVERY
      task_type: ADAPTIVE_DISCOVERY_LOOP
      inputs: {initial_temperature_c: "{{.input.from_c}}", duration_s: "{{.input.seconds}}"}
      constraints: {endpoint_error_tolerance_c: 0.000001, max_iterations: 6}
    print: "{{.cool.reason}}"
    transition:
      branches:
        - {operator: equals, when: completed, goto: sign_off}
        - {operator: default, goto: untrusted}

  - id: sign_off
    handler: approval
    with: "{{.cool.outputs}}"
    approval:
      question: 'Sign off {{printf "%.6f" .cool.outputs.final_temperature_c}} °C after {{.input.seconds}} s?'
      editable: false  # An edited number would have no evidence.
    transition:
      branches:
        - {operator: equals, when: approved, goto: signed}
        - {operator: default, goto: unsigned}

  - id: signed
    handler: noop
    prompt_template: 'Signed off: {{printf "%.6f" .sign_off.final_temperature_c}} °C after {{.input.seconds}} s.'

  - id: untrusted
    handler: raise_error
    prompt_template: "There is no number to trust: {{.cool.reason}}"

  - id: unsigned
    handler: raise_error
    prompt_template: "The number was not signed off: {{.sign_off_eval}}."
