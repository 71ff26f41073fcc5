# chainwright run librarian "How long do we keep backups?"
id: librarian
description: Answers from a team's notes through an MCP server, and adds to them with a person's approval.
token_limit: 16000
tasks:
  - id: think
    handler: chat_completion
    system_instruction: >-
      Answer from the team's notes: search them, read what you need, and name the note that you used. If they do not
      have the answer, say so. Add a note only when you are asked to.
    execute_config:
      tools: [notes]
      max_tokens: 1000
      shift: true
      retry_policy: &patient {max_attempts: 3, initial_backoff: 1s}
    transition:
      branches:
        - {operator: equals, when: tool_call, goto: act}
        - {operator: default, goto: end}

  - id: act
    handler: execute_tool_calls
    transition:
      branches:
        # The budget stops a run wherever it is. This ends the search before that, while there is enough left to answer.
        - {operator: edge_traversed_at_least, edge: think->act, when: 6, goto: conclude}
        - {operator: default, goto: think}

  - id: conclude
    handler: chat_completion
    system_instruction: The search is over. Answer from what you have found, and say what is still unknown.
    execute_config: {max_tokens: 1000, shift: true, retry_policy: *patient}
