chain: design
tests:
  - name: the design keeps the calibrated cell under 40 °C
    input: &bench
      current_a: 20
      times_s: [120, 600, 1080, 1560, 2040, 2520, 3000, 3480]
      core_c: [25.92, 28.91, 31.14, 32.73, 33.77, 34.53, 35.15, 35.58]
    verdicts:
      - {action: approve}
    expect:
      path: [fit, search, design, sign_off]

  - name: a design that is rejected is no result
    input: *bench
    verdicts:
      - {action: reject, reason: The fan is too loud.}
    expect:
      status: blocked
