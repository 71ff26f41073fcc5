chain: invoice
tests:
  - name: a small invoice is booked and paid unasked
    input: &text {text: "Invoice 2041 from Acme Paper."}
    replies: &small
      - {task: read, content: {number: "2041", vendor: Acme Paper, total: 80}}
      - &harmless {task: suspicious, content: false}
    tools: &erp
      erp.known_vendor: &known [{result: true}]
      erp.seen: &new [{result: false}]
      erp.book: [{result: {entry: e-1}}]
      erp.pay: [{result: {id: payment-1}}]
    events: &settled
      - {event: bank.result, key: payment-1, value: {status: settled}}
    expect:
      path: [read, checks, book, pay, bank]
      asks: []
      output: {status: settled}

  - name: a large one needs two approvers
    input: *text
    replies: &large
      - {task: read, content: {number: "2041", vendor: Acme Paper, total: 1250}}
      - *harmless
    tools: *erp
    verdicts:
      - {action: approve, by: [ana, cy]}
    events: *settled
    expect:
      path: [read, checks, signoff, book, pay, bank]
      asks:
        - {question: "Pay 1250 to Acme Paper?", quorum: 2}

  - name: a rejected one is not booked
    input: *text
    replies: *large
    tools: {erp.known_vendor: *known, erp.seen: *new, erp.book: []}
    verdicts:
      - {action: reject, by: [bo]}
    expect:
      status: blocked

  - name: a duplicate is refused
    input: *text
    replies: *small
    tools: {erp.known_vendor: *known, erp.seen: [{result: true}], erp.book: []}
    expect:
      status: failed
      error: {contains: Invoice 2041 failed its checks.}

  - name: a payment that cannot be ordered is taken out of the ledger
    input: *text
    replies: *small
    tools:
      <<: *erp
      erp.pay: [{error: the account is frozen}]
      erp.unbook: &unbooked [{when: e-1, result: null}]
    expect:
      status: failed
      error: {contains: the account is frozen}

  - name: so is one that the bank refuses
    input: *text
    replies: *small
    tools: {<<: *erp, erp.unbook: *unbooked}
    events:
      - {event: bank.result, key: payment-1, value: {status: returned}}
    expect:
      status: failed
      error: {contains: The bank refused the payment.}
