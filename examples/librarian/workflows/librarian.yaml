# chainwright run librarian "How long do we keep backups?"
id: librarian
description: Answers from a team's notes through an MCP server, and adds to them with a person's approval.
token_limit: 16000
tasks:
  - id: answer
    agent: "{{.input}}"
    system: >-
      Answer from the team's notes: search them, read what you need, and name the note that you used. If they do not
      have the answer, say so. Add a note only when you are asked to.
    tools: [notes]
    max_turns: 7
    max_tokens: 1000
