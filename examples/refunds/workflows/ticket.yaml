# chainwright run ticket --input-type json '{"from": "customer@example.com", "text": "Order 1002 leaks. Refund, please."}'
id: ticket
description: Sorts a support ticket, refunds an order where that is asked for, and drafts the reply.
tasks:
  - id: read
    handler: extract
    prompt_template: "{{.input.text}}"
    system_instruction: Sort this support ticket.
    execute_config: &patient
      max_tokens: 1000
      retry_policy: {max_attempts: 3, initial_backoff: 1s}
    extract:
      schema:
        type: object
        properties:
          kind: {enum: [refund, bug, other], description: Choose refund only if the customer asks for money back.}
          order_id: {type: [integer, "null"], description: The order's number if the ticket gives one.}
        required: [kind, order_id]
        additionalProperties: false
    eval: '{{if and (eq .read.kind "refund") (not (.read.order_id | default 0))}}which_order{{else}}{{.read.kind}}{{end}}'
    retry_on_failure: 1
    transition:
      on_failure: hand_over
      branches:
        - {operator: equals, when: refund, goto: look_up}
        - {operator: equals, when: which_order, goto: ask_for_order}
        - {operator: equals, when: bug, goto: draft}
        - {operator: default, goto: hand_over}

  # The model only names the order. Whose it is and how much it is worth come from the shop, so no wording of a ticket
  # can change them.
  - id: look_up
    handler: tools
    tools: {name: shop, tool_name: find_order}
    with: {order_id: "{{.read.order_id}}", email: "{{.input.from}}"}
    eval: "{{.look_up.refundable}}"
    transition:
      on_failure: hand_over
      branches:
        - {operator: gt, when: 0, goto: refund}
        - {operator: default, goto: hand_over}

  # Above 50, policy.json makes this wait for a person, who may also lower the amount.
  - id: refund
    handler: tools
    tools: {name: shop, tool_name: refund}
    with: {order_id: "{{.look_up.order_id}}", amount: "{{.look_up.refundable}}"}
    on_error: pause
    transition:
      on_denied: hand_over
      branches:
        - {operator: default, goto: confirm}

  - id: confirm
    handler: noop
    with:
      action: refunded
      reply: 'We have refunded {{printf "%.2f" (float64 .refund.amount)}} for your {{.look_up.item}}. We are sorry for the trouble.'

  - id: ask_for_order
    handler: noop
    with: {action: replied, reply: Please send us the number of your order.}

  - id: draft
    handler: chat_completion
    prompt_template: "{{.input.text}}"
    system_instruction: >-
      You answer bug reports for {{var:shop|our shop}}. Draft a short reply that asks for whatever is needed to
      reproduce the fault. Promise no refund.
    execute_config: *patient
    transition:
      branches:
        - {operator: default, goto: send_draft}

  - id: send_draft
    handler: noop
    with: {action: replied, reply: "{{(last .draft.Messages).Content}}"}

  - id: hand_over
    handler: noop
    with: {action: handed_over, reply: A colleague will write to you shortly.}
