openapi: 3.1.0
info:
  title: execd
  summary: Isolated shell sessions over HTTP
  description: |
    A JSON body is read whatever its content type. In it, `null` means omitted, and unknown fields are
    ignored unless the schema forbids them. An empty query value counts as omitted.

    An event stream is a series of JSON objects, each on one line and followed by a blank line. With
    `sse=standard` they come in `id:` and `data:` frames. A stream's schema describes one such frame.

    An unknown path gives 404 `NOT_FOUND`, and an unknown method 405 `METHOD_NOT_ALLOWED`.

    Past `max_connections`, or with no descriptors left, a new connection gets 429 for all but `/ping`
    and `DELETE`. So does work for a session in which `max_queued_per_session` requests wait.
    A body past `bodies_total_max_bytes` gets 429, as does a stream or a large reply past
    `streams_total_max_bytes`, and any request that lacks a descriptor.
    Headers that take longer than `header_timeout` get 408.
  license: {name: Apache-2.0, identifier: Apache-2.0}
servers: [{url: /}]
# A daemon with no access token asks for nothing.
security: [{token: []}, {apiKey: []}, {}]
tags:
  - {name: daemon, description: The daemon and its host}
  - {name: sessions, description: Isolated sessions and their runs}
  - {name: layers, description: "A session's changes: diff, commit, checkpoints and forks"}
  - {name: files, description: "Files of the host, of a chosen identity or of a session"}
  - {name: commands, description: "Commands and shells on the host, with no isolation"}
  - {name: code, description: Jupyter kernels and SQL}
  - {name: terminals, description: Shells over a WebSocket}

components:
  securitySchemes:
    token: {type: apiKey, in: header, name: X-EXECD-ACCESS-TOKEN}
    apiKey: {type: apiKey, in: header, name: OPEN-SANDBOX-API-KEY, description: The same token}
    bearer: {type: http, scheme: bearer, description: "`metrics_token`, which can only read the metrics"}

  responses:
    Malformed:
      description: The body or a parameter is malformed. The message names the field
      content: &error {application/json: {schema: {$ref: Error}}}
    Unauthorized:
      description: The access token is missing or wrong
      content:
        application/json:
          schema: {type: object, required: [error], properties: {error: {type: string}}}
    Forbidden:
      description: No token is set, and the request may come from a session or from a web page
      content: *error
    Stalled: {description: The body stopped arriving for `stall_timeout`, content: *error}
    TooLarge: {description: The body exceeds `max_body_bytes` or `max_json_depth`, content: *error}
    Crowded: {description: A limit is reached. The message names it, content: *error}

  parameters:
    sse:
      name: sse
      in: query
      description: Frames the events for a generic SSE client
      schema: {enum: [standard]}
    cursor:
      name: cursor
      in: query
      description: The byte offset to read from
      schema: {type: integer, minimum: 0, default: 0}

  schemas:
    Error:
      type: object
      required: [code, message]
      properties:
        code: {type: string, examples: [INVALID_REQUEST_BODY, SESSION_NOT_FOUND]}
        message: {type: string}
        conflicts: {$ref: Strings, description: "The paths, for `COMMIT_CONFLICT`"}
    Time: {type: string, format: date-time}
    Count: {type: integer, minimum: 0}
    Strings: {type: array, items: {type: string}}

    # These are for the fields of requests, which may be null.
    Text: {type: [string, "null"]}
    Texts: {type: [array, "null"], items: {type: string}}
    Switch: {type: [boolean, "null"]}
    Amount: {type: [integer, "null"], minimum: 0}
    UnixId: {type: [integer, "null"], minimum: 0, maximum: 4294967294}
    Variables: {type: [object, "null"], additionalProperties: {type: string}}
    Encoding:
      description: Lines of text by default. `base64` gives the exact bytes, in chunks
      enum: [utf-8, utf8, text, base64, null]

    StopReason: {enum: [timeout, interrupted, quota, memory]}
    Event:
      description: "`init` comes first, and `execution_complete` or `error` last. A `ping` comes every 3 s"
      type: object
      required: [type, timestamp]
      properties:
        type: {enum: [init, ping, stdout, stderr, execution_count, result, execution_complete, error]}
        timestamp: {type: integer, description: Unix milliseconds}
        text: {type: string, description: "Output, or in `init` the id of what runs"}
        encoding: {const: base64}
        event_id: {type: string, description: Where a command's stream can be resumed}
        execution_count: {type: integer}
        results: {type: object, description: Data by MIME type. `text` repeats `text/plain`}
        execution_time: {type: integer, description: Milliseconds}
        session_id: {type: string, description: In the `init` of a run that has a session of its own}
        run_id: {type: string}
        started_at: {$ref: Time}
        finished_at: {$ref: Time}
        exit_code: {type: integer}
        reason: {$ref: StopReason}
        error: {$ref: Failure}
    Failure:
      type: object
      required: [ename, evalue, traceback]
      properties:
        ename: {type: string}
        evalue: {type: string}
        traceback: {$ref: Strings}
        exit_code: {type: integer}
