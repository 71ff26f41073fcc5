# chainwright run invoice '{"text": "Invoice 2041 from Acme Paper. Total: 1250.00"}'
id: invoice
input: {type: object, required: [text]}
tasks:
  - id: read
    llm: "Read this invoice: {{.input.text}}"
    schema: schemas/invoice.json
  - id: checks
    parallel:
      known: {tool: erp.known_vendor, with: {name: "{{.read.vendor}}"}}
      duplicate: {tool: erp.seen, with: {number: "{{.read.number}}"}}
      suspicious: {llm: "Is this invoice suspicious? {{.read}}", schema: {type: boolean}}
  - id: refuse
    if: "{{or .checks.duplicate .checks.suspicious (not .checks.known)}}"
    fail: "Invoice {{.read.number}} failed its checks."
  - id: signoff
    if: "{{gt .read.total 1000}}"
    approval: {question: "Pay {{.read.total}} to {{.read.vendor}}?", approvers: [ana, bo, cy], quorum: 2}
  - id: book
    tool: erp.book
    with: "{{.read}}"
    undo: {tool: erp.unbook, with: {entry: "{{.book.entry}}"}}
  - id: pay
    tool: erp.pay
    with: "{{.read}}"
  - id: bank
    wait: {event: bank.result, key: "{{.pay.id}}", expires: 14d}
  - id: bounced
    if: '{{ne .bank.status "settled"}}'
    fail: The bank refused the payment.
