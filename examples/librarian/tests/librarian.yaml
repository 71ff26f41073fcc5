chain: librarian
tests:
  - name: it searches unasked, and answers from what it finds
    input: How long do we keep backups?
    read_only: [notes.search]
    tools:
      notes.search: [{result: "backups: Backups are kept for 35 days."}]
    replies:
      - tool_calls: &search [{name: notes.search, arguments: {words: backups kept}}]
      - {when: kept for 35 days, content: "35 days, says the note on backups."}
    expect:
      asks: []
      output: {contains: 35 days}

  - name: a new note needs approval
    input: Note that the office closes at six.
    tools:
      notes.add: [{result: Added the note office.}]
    replies:
      - tool_calls: &add [{name: notes.add, arguments: {name: office, text: It closes at six.}}]
      - content: Done.
    verdicts:
      - {action: approve}
    expect:
      asks:
        - {tool: notes.add, arguments: {name: office, text: It closes at six.}}

  - name: the model is told of a rejection, and nothing is written
    input: Note that the office closes at six.
    tools: {notes.add: []}
    replies:
      - tool_calls: *add
      - {when: It closes at seven, content: The note was not added.}
    verdicts:
      - {action: reject, reason: It closes at seven.}
    expect:
      usage: {tool_calls: 0, denied_calls: 1}

  - name: a search that does not end is stopped
    input: Who waters the plants?
    read_only: [notes.search]
    tools:
      notes.search: [{result: No note has these words., times: 6}]
    replies:
      - {tool_calls: *search, times: 7}
    expect:
      status: failed
      error: {contains: max_turns}
      usage: {model_calls: 7}

  - name: the project's budget stops a run whose turns are too large
    input: Who waters the plants?
    read_only: [notes.search]
    tools:
      notes.search: [{result: No note has these words., times: 4}]
    replies:
      - {tool_calls: *search, usage: {input_tokens: 15000, output_tokens: 100}, times: 4}
    expect:
      status: failed
      error_kind: budget
      usage: {model_calls: 4}
