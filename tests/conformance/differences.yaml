# The recorded cases in which contenox silently gives a wrong result, each with the right value and the reason.
# The recordings in cases/ stay as they were made.

# By the case's name. Each key under `expect`, and a `model_script`, replaces that key of the recording.
chains:
  budget-counts-characters:
    reason: A Japanese character is about a token, so 40 of them are above a token_limit of 10.
    model_script: []
    expect:
      status: failed
      error_mentions: [about 40 tokens]
      path: [{task: respond, attempt: 0, eval: null, failed: true}]
      model_requests: []
  chat-thinking-stored-not-resent:
    reason: A reply that the token limit cut off fails its attempt.
    expect:
      status: failed
      error_mentions: [cut off, Still]
      path:
        - {task: one, attempt: 0, eval: executed, failed: false}
        - {task: two, attempt: 0, eval: null, failed: true}
  input-template-json-number-is-float:
    reason: A whole number of the data prints with its own digits, not as 2.5e+06.
    expect: {output: 3 2500000 2500000 true}
  input-template-unset-variable:
    reason: Printing a missing value into a task's input is an error that names it, not the text <no value>.
    expect: {status: failed, error_mentions: [".b is missing"], path: []}
  tools-output-template-cannot-see-variables:
    reason: Printing a missing value into the next task's input is an error that names it, not the text <no value>.
    expect:
      status: failed
      error_mentions: [wx, ".input is missing"]
      path: [{task: wx, attempt: 0, eval: null, failed: true}]

# By the template and its data. `expect` replaces the recorded output.
templates:
  - template: "{{int64 .a}} {{.a}}"
    data: {a: 1700000000}
    reason: A whole number of the data prints with its own digits, not as 1.7e+09.
    expect: "1700000000 1700000000"
  - template: '{{printf "%d" .n}}'
    data: {n: 3}
    reason: A whole number of the data prints with its own digits under any verb for it, not as %!d(float64=3).
    expect: "3"

# By the duration's text. `expect` is in nanoseconds.
durations:
  1d:
    reason: Every duration takes days and weeks, which an ask's expiry needs. Go refuses both.
    expect: 86400000000000
