chain: digest
tests:
  # The items of a map run side by side, so each entry says which one it is for.
  - name: the notes of every part reach the answer
    input: reports
    vars: {question: How did sales go?}
    tools:
      documents.find_parts: &two
        - result: [{file: north.md, part: 1}, {file: south.md, part: 1}]
      documents.read_part: &texts
        - {when: north.md, result: Sales in the north rose by a tenth.}
        - {when: south.md, result: Sales in the south fell.}
    replies:
      - {item: 0, when: How did sales go?, content: {facts: [They rose by a tenth.]}}
      - {item: 1, content: {facts: [They fell.]}}
      - task: combine
        when: "north.md: They rose by a tenth.\nsouth.md: They fell."
        content: Up in the north, down in the south.
    expect:
      path: [find, take_notes, facts, combine, report]
      output: {contains: "Up in the north, down in the south.", excludes: Not read}

  - name: a part that fails is named, and costs no other
    input: reports
    tools: {documents.find_parts: *two, documents.read_part: *texts}
    replies:
      - {item: 0, content: {facts: [They rose by a tenth.]}}
      - {item: 1, content: I would rather not., times: 3}
      - {task: combine, content: Up in the north.}
    expect:
      output: "Up in the north.\nNot read: south.md, part 1\n"

  - name: without a fact, no answer is made up
    input: reports
    tools: {documents.find_parts: *two, documents.read_part: *texts}
    replies:
      - {chain: notes, content: {facts: []}, times: 2}
    expect:
      path: [find, take_notes, facts, report]
      output: {contains: Nothing that was read bears on the question.}

  - name: an empty folder is an error
    input: reports
    tools:
      documents.find_parts: [{result: []}]
    expect:
      status: failed
      error: {contains: no text files in reports}
