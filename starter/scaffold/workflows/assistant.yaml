# chainwright run assistant "How many words are in 'to be or not to be'?"
id: assistant
description: A model that may use tools, for at most five rounds.
token_limit: 32000
tasks:
  - id: think
    handler: chat_completion
    system_instruction: You are a concise assistant. Today is {{date}}.
    execute_config:
      tools: [words]
      max_tokens: 8000
    transition:
      branches:
        - {operator: equals, when: executed, goto: end}
        - {operator: edge_traversed_at_least, edge: think->act, when: "5", goto: conclude}
        - {operator: default, goto: act}

  - id: act
    handler: execute_tool_calls
    transition:
      branches:
        - {operator: default, goto: think}

  - id: conclude
    handler: chat_completion
    system_instruction: Answer now, with what you have.
    execute_config: {tools: [], max_tokens: 8000}
