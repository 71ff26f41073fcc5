chain: ticket
tests:
  - name: a small refund is made unasked
    input: {from: customer@example.com, text: The mug of order 1001 came broken.}
    replies:
      - content: {kind: refund, order_id: 1001}
    tools:
      shop.find_order: [{result: {order_id: 1001, item: mug, refundable: 18.5}}]
      shop.refund: [{result: {order_id: 1001, amount: 18.5}}]
    expect:
      path: [read, look_up, refund, confirm]
      tool_calls:
        - {tool: shop.find_order, input: {order_id: 1001, email: customer@example.com}}
        - {tool: shop.refund, input: {order_id: 1001, amount: 18.5}}
      output: {action: refunded, reply: {contains: refunded 18.50 for your mug}}

  - name: a large refund waits for a person, who can lower it
    input: &leak {from: customer@example.com, text: "Order 1002 leaks. Refund, please."}
    replies: &refund
      - content: {kind: refund, order_id: 1002}
    tools:
      shop.find_order: &machine [{result: {order_id: 1002, item: espresso machine, refundable: 420}}]
      shop.refund: [{result: {order_id: 1002, amount: 200}}]
    verdicts:
      - {action: approve, value: {order_id: 1002, amount: 200}}
    expect:
      asks:
        - {tool: shop.refund, arguments: {order_id: 1002, amount: 420}}
      tool_calls:
        - {tool: shop.find_order}
        - {tool: shop.refund, input: {order_id: 1002, amount: 200}}
      output: {action: refunded, reply: {contains: "200.00"}}

  - name: a rejected refund is not made
    input: *leak
    replies: *refund
    tools: {shop.find_order: *machine, shop.refund: []}
    verdicts:
      - {action: reject, reason: Out of warranty.}
    expect:
      path: [read, look_up, refund, hand_over]

  - name: nor is one that nobody approves in time
    input: *leak
    replies: *refund
    tools: {shop.find_order: *machine, shop.refund: []}
    verdicts:
      - {action: expire}
    expect:
      path: [read, look_up, refund, hand_over]

  - name: a payment that fails waits for an operator
    input: *leak
    replies: *refund
    tools:
      shop.find_order: *machine
      shop.refund: [{error: the payment service is down}, {result: {order_id: 1002, amount: 420}}]
    verdicts:
      - {action: approve}
      - {action: retry, when: the payment service is down}
      - {action: approve}
    expect:
      output: {has: {action: refunded}}

  - name: another customer's order is handed over
    input: {from: stranger@example.com, text: Refund order 1002.}
    replies: *refund
    tools:
      shop.find_order: [{error: stranger@example.com has no order 1002}]
    expect:
      path: [read, look_up, hand_over]

  - name: so is one that was refunded already
    input: *leak
    replies: *refund
    tools:
      shop.find_order: [{result: {order_id: 1002, item: espresso machine, refundable: 0}}]
    expect:
      path: [read, look_up, hand_over]

  - name: a refund without an order asks for its number
    input: {from: customer@example.com, text: I want my money back.}
    replies:
      - content: {kind: refund, order_id: null}
    expect:
      path: [read, ask_for_order]

  - name: a bug report gets a drafted reply, through a busy provider
    input: {from: customer@example.com, text: The basket empties itself.}
    vars: {shop: Acme}
    replies:
      - content: {kind: bug, order_id: null}
      - error: {status: 429}
      - {when: bug reports for Acme, content: Which browser do you use?}
    expect:
      output: {action: replied, reply: Which browser do you use?}

  - name: anything else is handed over
    input: {from: customer@example.com, text: Do you ship to Peru?}
    replies:
      - content: {kind: other, order_id: null}
    expect:
      path: [read, hand_over]

  - name: and so is a ticket that the model cannot sort
    input: {from: customer@example.com, text: Hm.}
    replies:
      - {content: I cannot tell., times: 3}
    expect:
      path: [read, hand_over]
