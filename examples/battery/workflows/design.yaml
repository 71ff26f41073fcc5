# chainwright run design --input-file bench.json
id: design
description: Calibrate the cell's model to a bench test, find the cheapest cooling with it, and have a person sign off.
input: {type: object, required: [current_a, times_s, core_c]}
tasks:
  - id: fit
    simulate:
      objective: Which resistance and still-air conductance explain the bench test?
      domain: BATTERY
      task_type: CALIBRATION
      inputs: {current_a: "{{.input.current_a}}", times_s: "{{.input.times_s}}"}
      constraints:
        fit: {resistance_ohm: [0.001, 0.1], still_air_w_k: [0.05, 5]}
        observed: {core_c: "{{.input.core_c}}"}
        max_residual: 0.2

  - id: search
    simulate:
      objective: The cheapest cooling that keeps the cell under 40 °C for an hour at 40 A
      domain: BATTERY
      task_type: OPTIMIZATION
      inputs:
        current_a: 40
        resistance_ohm: "{{.fit.estimates.resistance_ohm.value}}"
        still_air_w_k: "{{.fit.estimates.still_air_w_k.value}}"
      constraints:
        vary: {flow_l_s: [0.05, 4], fins: [2, 40], plate: {choices: [copper, steel]}}
        minimize: cost
        require: {peak_c: {max: 40}}
        max_evaluations: 80

  - id: design
    set:
      cooling: "{{.search.best.inputs}}"
      cost: "{{.search.best.outputs.cost}}"
      peak_c: "{{.search.best.outputs.peak_c}}"
      calibration: "{{.fit.estimates}}"

  - id: sign_off
    approval:
      question: >-
        {{.design.cooling.fins}} {{.design.cooling.plate}} fins and {{printf "%.2f" .design.cooling.flow_l_s}} l/s of air
        hold the cell at {{printf "%.1f" .design.peak_c}} °C, for {{printf "%.2f" .design.cost}}. Build it?
      editable: false  # An edited design would not have been simulated.
