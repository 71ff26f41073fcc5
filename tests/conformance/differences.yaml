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

# The recorded templates run as `print` does, which follows Go. As a task's input these give another result, by their
# line in templates.jsonl. Null is an error.
inputs:
  - reason: A missing value is an error that names it.
    lines:
      3: null  # {{.user.missing}}
      4: null  # {{.missing.deeper}}
      9: null  # {{.x}}
      88: null  # {{index .stock "plums"}}
      114: null  # {{printf "%s" .missing}}
      135: null  # {{cat "a" .n .missing .ok}}
      144: null  # {{join "," (list "a" nil 2)}}|{{join "," .name}}|{{join "," .missing}}|
      169: null  # {{fromJson "{broken"}}
      177: null  # {{first .none}} {{last .none}}
  - reason: Null prints as null.
    lines:
      8: "null"  # {{.}}
      16: "[1 null a b [true 2.5] map[k:null]]"  # {{.}}
      66: "null"  # {{define "bare"}}{{.}}{{end}}{{template "bare"}}
      108: "map[address:map[city:Turin] role:admin]|[3 1 4 1 5]|null"  # {{printf "%v|%v|%v" .user .nums .nothing}}
  - reason: A number prints without an exponent.
    lines:
      12: "1700000000.5"  # {{.a}}
      212: "1000000"  # {{mulf 1000 1000}}
  - reason: An integer and a JSON number of the same value are the same number.
    lines:
      54: "xxx"  # {{range .n}}x{{end}}
      73: "true"  # {{eq .n 3}}
      124: "the"  # {{trunc .n .text}}
      160: "true true"  # {{deepEqual .tags (list "red" "green" "blue")}} {{deepEqual .n 3}}
      184: "[3 4 5] [3 4 5]"  # {{without .nums 1}} {{without .nums 1.0}}
      185: "true true"  # {{has 4 .nums}} {{has 4.0 .nums}}
  - reason: A function fails where Go makes up a result.
    lines:
      113: null  # {{printf "%s and %s" .name}}
      204: null  # {{add .price 1}} {{add "4" 1}} {{add "x" 1}} {{add .missing 1}}
      210: null  # {{max 1 .n 2}} {{min 5 .price}}
      214: null  # {{int .price}} {{int .neg}} {{int "42"}} {{int "abc"}} {{int .ok}}
      216: null  # {{float64 "2.50"}} {{float64 3}} {{float64 "x"}}
      217: null  # {{atoi "12"}} {{atoi "1x"}}
  - reason: coalesce of empty values is the empty one, not a missing value.
    lines:
      152: ""  # {{coalesce .missing .empty}}
