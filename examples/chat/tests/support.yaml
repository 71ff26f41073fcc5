chain: support
tests:
  - name: a refund waits for a person
    input: Refund my kettle.
    vars: {customer: ada}
    tools:
      shop.refund: [{result: Order A-17 is refunded.}]
    replies:
      - tool_calls: [{name: shop.refund, arguments: {number: A-17}}]
      - {when: is refunded, content: It is refunded.}
    verdicts:
      - {action: approve}
    expect:
      asks: [{tool: shop.refund, arguments: {number: A-17}}]
      output: It is refunded.
