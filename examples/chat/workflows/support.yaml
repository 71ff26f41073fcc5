# chainwright run support "What have I ordered?" --var customer=ada
id: support
description: One turn of a chat with a shop's customer.
tasks:
  - id: answer
    agent: "{{.input}}"
    system: You help a shop's customer with their orders. Answer briefly, in plain text.
    tools: [shop]
    max_turns: 6
    max_tokens: 2000
