paths:
  /command:
    post:
      operationId: runCommand
      summary: Run a command on the host
      description: Hanging up stops nothing, and the stream can be resumed.
      parameters: [sse]
      body: CommandRequest
      responses:
        200: [events, Event, "The command, or for a background one only its start"]
        429: There are `max_commands` running commands
        500: &io I/O failed
    get:
      operationId: listCommands
      summary: List the commands
      parameters:
        - {name: running, in: query, schema: {type: boolean}}
        - {name: limit, in: query, schema: {type: integer, minimum: 0, default: 1000}}
      responses:
        200: [CommandList, Newest first]
        400: A parameter is malformed
    delete:
      operationId: interruptCommand
      summary: Interrupt a command, or delete a shell session
      parameters: [target]
      responses:
        200: Its processes are gone
        400: There is no `id`
        500: The id is unknown, or the command has finished
  /command/status/{command_id}:
    get:
      operationId: getCommand
      summary: Get a command's status
      responses:
        200: [CommandStatus, The status]
        404: &unknown There is no such command
  /command/{command_id}/logs:
    get:
      operationId: getCommandLogs
      summary: Read a background command's output
      parameters: [cursor]
      responses:
        200:
          description: The output from `cursor` on. At most the last 16 MiB are kept
          headers:
            EXECD-COMMANDS-TAIL-CURSOR: {description: The next cursor, required: true, schema: {$ref: Count}}
          content: {text/plain: {schema: {type: string}}}
        400: The cursor is malformed, or there is no such background command
        500: *io
  /command/{command_id}/events:
    get:
      operationId: followCommand
      summary: Follow a command's stream, or resume it
      parameters:
        - {name: after, in: query, description: The last `event_id` received, schema: {type: string}}
        - {name: Last-Event-ID, in: header, description: The same. It wins, schema: {type: string}}
        - {name: encoding, in: query, schema: {$ref: Encoding, type: string}}
        - sse
      responses:
        200: [events, Event, "The rest, with no loss and no repeat"]
        204: That was the last event
        400: A parameter is malformed, or the event is not this command's
        404: *unknown
        410: The output after that event is no longer kept
  /session:
    post:
      operationId: createShell
      summary: Create a shell session on the host
      body: ShellRequest?
      responses:
        200: [Created, The session]
        429: There are `max_shell_sessions` sessions
        500: The shell did not start
  /session/{shell_id}/run:
    post:
      operationId: runInShell
      summary: Run code in a shell session
      parameters: [sse]
      body: ShellRunRequest
      responses:
        200: [events, Event, "The run, with standard error merged into `stdout`"]
        429: There are `max_runs_per_session` or `max_runs` runs in progress
        500: There is no such session, or I/O failed
  /session/{shell_id}:
    delete:
      operationId: deleteShell
      summary: End a shell session and its jobs
      responses: {200: It has ended, 404: There is no such session}

parameters:
  command_id: {name: command_id, in: path, required: true, schema: {type: string}}
  shell_id: {name: shell_id, in: path, required: true, schema: {type: string}}
  target:
    name: id
    in: query
    required: true
    description: The `text` of the `init` event
    schema: {type: string, minLength: 1}

schemas:
  CommandRequest:
    description: Exactly one of `command` and `argv` is required
    type: object
    properties:
      command: {$ref: Text, description: Shell code}
      argv: {$ref: Texts, description: A program and its literal arguments}
      cwd: {$ref: Text, description: Must exist. `~` and variables expand}
      envs: {$ref: Variables}
      uid: {$ref: UnixId}
      gid: {$ref: UnixId, description: Needs `uid`}
      timeout: {$ref: Amount, description: Milliseconds; 0 is none}
      background: {$ref: Switch}
      encoding: {$ref: Encoding}
    examples: [{command: echo hi}]
  CommandStatus:
    type: object
    required: [id, content, background, running, started_at]
    properties:
      id: {type: string}
      content: {type: string, description: The first 64 KiB of the command}
      background: {type: boolean}
      running: {type: boolean}
      started_at: {$ref: Time}
      finished_at: {$ref: Time}
      exit_code: {type: integer, description: "-1 after a signal, and 255 if it could not start"}
      error: {type: string}
      reason: {$ref: StopReason}
  CommandList:
    type: object
    required: [commands]
    properties: {commands: {type: array, items: {$ref: CommandStatus}}}
  Created: {type: object, required: [session_id], properties: {session_id: {type: string}}}
  ShellRequest:
    type: object
    properties: {cwd: {$ref: Text, description: Made if it is missing}}
  ShellRunRequest:
    type: object
    required: [command]
    properties:
      command: {type: string, minLength: 1}
      cwd: {$ref: Text, description: Lasts beyond this run}
      envs: {$ref: Variables, description: For this run only}
      timeout: {$ref: Amount, description: Milliseconds; 0 is 24 hours}
      encoding: {$ref: Encoding}
