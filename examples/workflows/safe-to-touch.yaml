# chainwright run safe-to-touch '{"from_c": 100, "seconds": 100}'
id: safe-to-touch
description: Computes how far a part cools, to a millionth of a degree, and has an engineer sign the number off.
input: {type: object, required: [from_c, seconds]}
tasks:
  - id: cool
    simulate:
      objective: "Find the temperature of a part {{.input.seconds}} s after it was at {{.input.from_c}} °C."
      domain: SCIENTIFIC_DISCOVERY
      task_type: ADAPTIVE_DISCOVERY_LOOP
      inputs: {initial_temperature_c: "{{.input.from_c}}", duration_s: "{{.input.seconds}}"}
      constraints: {endpoint_error_tolerance_c: 0.000001, max_iterations: 6}

  - id: sign_off
    approval:
      question: 'Sign off {{printf "%.6f" .cool.final_temperature_c}} °C after {{.input.seconds}} s?'
      editable: false  # An edited number would have no evidence.

  - id: signed
    set: 'Signed off: {{printf "%.6f" .sign_off.final_temperature_c}} °C after {{.input.seconds}} s.'
