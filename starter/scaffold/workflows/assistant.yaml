# yaml-language-server: $schema=../schemas/chain.schema.json
# chainwright run assistant "How many words are in 'to be or not to be'?"
id: assistant
description: A model that may use tools before it answers.
tasks:
  - id: answer
    agent: "{{.input}}"
    system: You are a concise assistant. Today is {{date}}.
    tools: [words]
    max_turns: 6
    max_tokens: 8000
