paths:
  /pty:
    post:
      operationId: createTerminal
      summary: Create a terminal, on the host or in an isolated session
      body: TerminalRequest?
      responses:
        201: [Created, Nothing starts until a holder connects]
        404: There is no such isolated session
        409: That session has ended
        429: There are `max_terminals` terminals
        500: I/O failed
        503: A session is named, and this host has no isolation
  /pty/{terminal_id}:
    get:
      operationId: getTerminal
      summary: Describe a terminal
      responses:
        200: [Terminal, The terminal]
        404: &unknown There is no such terminal
    delete:
      operationId: deleteTerminal
      summary: Kill a terminal's shell and foreground job, and hang up on its other jobs
      responses: {200: It is gone, 404: *unknown}
  /pty/{terminal_id}/ws:
    get:
      operationId: connectToTerminal
      summary: Open a terminal's WebSocket
      description: |
        A binary frame starts with its kind: 0 is input, 1 output, 2 standard error, and 3 an offset of
        8 bytes, big-endian, followed by recorded output.

        A text frame is JSON with a `type`. The client sends `stdin` (`data`), `resize` (`cols`, `rows`),
        `signal` (`signal`) and `ping`. The daemon sends `connected`, `pong`, `error` (`code`, `error`) and
        `exit` (`exit_code`).
      parameters:
        - {name: since, in: query, description: Replay from this byte, schema: {type: integer, minimum: 0}}
        - name: pty
          in: query
          description: 0 gives a new shell three pipes and no terminal
          schema: &flag {enum: ["0", "1", "false", "true"]}
        - {name: takeover, in: query, description: 1 replaces the holder, schema: *flag}
        - {name: mode, in: query, description: A viewer only watches, schema: {enum: [holder, viewer]}}
      responses:
        101: The WebSocket is open
        400: The request is no WebSocket handshake, or a parameter is malformed
        404: *unknown
        409: There is a holder already, or no shell for a viewer to watch
        429: The terminal has 256 viewers

parameters:
  terminal_id: {name: terminal_id, in: path, required: true, schema: {type: string}}

schemas:
  TerminalRequest:
    type: object
    properties:
      command: {$ref: Text, description: Runs in place of an interactive shell}
      cwd: {$ref: Text, description: Made if it is missing. `~` and variables expand}
      envs: {$ref: Variables, description: Full-screen programs need `TERM` here}
      isolated_session_id: {$ref: Text}
  Terminal:
    type: object
    required: [session_id, running, output_offset]
    properties:
      session_id: {type: string, description: The terminal's id}
      running: {type: boolean}
      output_offset: {$ref: Count, description: The bytes written so far}
      isolated_session_id: {type: string}
