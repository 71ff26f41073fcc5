# chainwright run ticket '{"from": "customer@example.com", "text": "Order 1002 leaks. Refund, please."}'
id: ticket
description: Sorts a support ticket, refunds an order where that is asked for, and drafts the reply.
input: {type: object, required: [from, text]}
tasks:
  - id: read
    llm: "{{.input.text}}"
    system: Sort this support ticket.
    max_tokens: 1000
    schema:
      type: object
      properties:
        kind: {enum: [refund, bug, other], description: Choose refund only if the customer asks for money back.}
        order_id: {type: [integer, "null"], description: The order's number if the ticket gives one.}
      required: [kind, order_id]
      additionalProperties: false
    switch: "{{.read.kind}}"
    cases: {refund: ask_for_order, bug: draft, other: hand_over}
    on_failure: hand_over

  - id: ask_for_order
    if: "{{empty .read.order_id}}"
    set: {action: replied, reply: Please send us the number of your order.}
    next: end

  # The model only names the order. Whose it is and how much it is worth come from the shop, so no wording of a ticket
  # can change them.
  - id: look_up
    tool: shop.find_order
    with: {order_id: "{{.read.order_id}}", email: "{{.input.from}}"}
    switch: "{{gt .look_up.refundable 0}}"
    cases: {true: refund, false: hand_over}
    on_failure: hand_over

  # Above 50, policy.json makes this wait for a person, who may also lower the amount.
  - id: refund
    tool: shop.refund
    with: {order_id: "{{.look_up.order_id}}", amount: "{{.look_up.refundable}}"}
    on_error: pause
    on_denied: hand_over
    on_expired: hand_over

  - id: confirm
    set:
      action: refunded
      reply: 'We have refunded {{printf "%.2f" .refund.amount}} for your {{.look_up.item}}. We are sorry for the trouble.'
    next: end

  - id: draft
    llm: "{{.input.text}}"
    system: >-
      You answer bug reports for {{var:shop|our shop}}. Draft a short reply that asks for whatever is needed to
      reproduce the fault. Promise no refund.
    max_tokens: 1000

  - id: send_draft
    set: {action: replied, reply: "{{.draft}}"}
    next: end

  - id: hand_over
    set: {action: handed_over, reply: A colleague will write to you shortly.}
