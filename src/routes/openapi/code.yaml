paths:
  /code:
    post:
      operationId: runCode
      summary: Run a cell, SQL or a command
      parameters: [sse]
      body: CodeRequest
      responses:
        200: [events, Event, The cell]
        429: There are `max_contexts` contexts, or `max_commands` running commands
        500: The language or context is unknown, or a kernel did not start
    delete:
      operationId: interruptCode
      summary: Interrupt what is running. A context keeps its state
      parameters: [target]
      responses:
        200: It has been interrupted
        400: There is no `id`
        500: The id is unknown, or Jupyter refused
  /code/context:
    post:
      operationId: createContext
      summary: Start a kernel
      body: ContextRequest
      responses:
        200: [Context, The kernel has answered]
        429: There are `max_contexts` contexts
        500: The language is unknown, or its kernel did not start
  /code/contexts:
    get:
      operationId: listContexts
      summary: List the contexts
      parameters: [{name: language, in: query, schema: {type: string}}]
      responses: {200: [Contexts, In no order]}
    delete:
      operationId: deleteContexts
      summary: End every context of a language
      parameters: [{name: language, in: query, required: true, schema: {type: string, minLength: 1}}]
      responses: {200: They have ended, 400: There is no `language`}
  /code/contexts/{context_id}:
    get:
      operationId: getContext
      summary: Describe a context
      responses:
        200: [Context, The context]
        404: &unknown There is no such context
    delete:
      operationId: deleteContext
      summary: End a context's cell and kernel
      responses: {200: It has ended, 404: *unknown}

parameters:
  context_id: {name: context_id, in: path, required: true, schema: {type: string}}

schemas:
  CodeRequest:
    type: object
    required: [code]
    properties:
      code: {type: string, minLength: 1}
      context:
        type: [object, "null"]
        properties:
          language:
            $ref: Text
            description: "`command` (the default), `background-command`, `sql`, or a kernel's language"
          id: {$ref: Text, description: By default the language's own context}
    examples: [{code: 6 * 7, context: {language: python}}]
  ContextRequest:
    type: object
    required: [language]
    properties:
      language: {type: string, minLength: 1}
      cwd: {$ref: Text, description: Made if it is missing}
  Context:
    type: object
    required: [id, language]
    properties: {id: {type: string}, language: {type: string}, cwd: {type: string}}
  Contexts: {type: array, items: {$ref: Context}}
