openapi: 3.0.3
info: {title: Shop, version: "1"}
paths:
  /orders:
    get:
      operationId: listOrders
      summary: List orders.
      parameters:
        - {name: status, in: query, schema: {type: string}, description: Only those in this state}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, exclusiveMinimum: true}}
        - {name: tag, in: query, schema: {type: array, items: {type: string}}}
        - {name: ids, in: query, explode: false, schema: {type: array, items: {type: integer}}}
        - {name: where, in: query, style: deepObject, schema: {type: object}}
        - {name: extra, in: query, schema: {type: object}}
        - {name: api_key, in: query, schema: {type: string}}
        - {name: X-Note, in: header, schema: {type: string}}
        - {name: Authorization, in: header, schema: {type: string}}
      responses:
        200: {description: The orders}
    post:
      operationId: createOrder
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Order"}
  /orders/{id}:
    parameters:
      - $ref: "#/components/parameters/Id"
    get: {operationId: getOrder}
    head: {}
    delete: {x-tool-name: cancel}
  /orders/{id}/lines:
    put:
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: array, items: {type: string}}
  /refunds:
    post:
      requestBody:
        content:
          application/x-www-form-urlencoded:
            schema: {type: object, properties: {cents: {type: integer}}}
  /healthz:
    get: {}
components:
  parameters:
    Id: {name: id, in: path, required: true, schema: {type: string}}
  schemas:
    Order:
      allOf:
        - type: object
          required: [id, item]
          properties:
            id: {type: string, readOnly: true}
            item: {type: string, example: tea, x-internal: true}
        - properties:
            count: {type: integer, nullable: true}
            example: {type: string}
            replaces: {$ref: "#/components/schemas/Order"}
