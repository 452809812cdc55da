prefixes:
  - path: /v1/isolated
    responses: {503: This host has no isolation}

paths:
  /session:
    post:
      operationId: createSession
      summary: Create an isolated session
      body: CreateRequest
      responses:
        201: [Session, The new session]
        400: &refused A field is malformed, or a path is missing or not allowed
        429: &full There are `max_sessions` sessions, or the stored layers have reached `upper_total_max_bytes`
        500: &failed A sandbox did not start, or I/O failed
        503: &lacking This host lacks what the session needs. There is no fallback to less isolation
  /run:
    post:
      operationId: runOnce
      summary: Create a session, run code in it and destroy it
      parameters: [sse]
      body: RunOnceRequest
      responses:
        200: [events, Event, The run]
        400: *refused
        409: &ended The session has ended
        429: *full
        500: *failed
        503: *lacking
  /sessions:
    get:
      operationId: listSessions
      summary: List the sessions
      parameters:
        - {name: all, in: query, description: Adds the retained ones, schema: {type: boolean}}
      responses:
        200: [SessionList, The sessions]
        400: &malformed A parameter is malformed
  /session/{session_id}:
    get:
      operationId: getSession
      summary: Describe a session
      responses:
        200: [Session, The session]
        404: &unknown There is no such session
    delete:
      operationId: deleteSession
      summary: End a session and all that runs in it
      parameters:
        - {name: purge, in: query, description: Also removes layers that would be retained, schema: {type: boolean}}
      responses: {200: It has ended, 400: *malformed, 404: *unknown, 500: &io I/O failed}
  /session/{session_id}/run:
    post:
      operationId: run
      summary: Run code in the session's shell
      description: The directory, variables, functions and options carry over. Hanging up stops the run.
      parameters: [sse]
      body: RunRequest
      responses:
        200: [events, Event, The run]
        202: [RunStatus, A background run has started]
        404: *unknown
        409: *ended
        429: There are `max_runs_per_session` or `max_runs` runs in progress
        500: *io
  /session/{session_id}/runs/{run_id}:
    get:
      operationId: getRun
      summary: Get a run's status
      responses:
        200: [RunStatus, The status]
        404: &unknownRun There is no such session or run
    delete:
      operationId: stopRun
      summary: Stop a run and all that it started
      responses: {200: It has ended, 404: *unknownRun}
  /session/{session_id}/runs/{run_id}/logs:
    get:
      operationId: getRunLogs
      summary: Read a background run's output
      parameters: [cursor]
      responses:
        200:
          description: The output from `cursor` on. The last 16 MiB are kept
          headers:
            EXECD-ISOLATED-TAIL-CURSOR: {description: The next cursor, required: true, schema: {$ref: Count}}
          content: {text/plain: {schema: {type: string}}}
        400: The cursor is malformed, or the run is in the foreground
        404: *unknownRun
        500: *io

parameters:
  session_id: {name: session_id, in: path, required: true, schema: {type: string}}
  run_id: {name: run_id, in: path, required: true, schema: {type: string}}

schemas:
  Profile: {enum: [strict, balanced], description: "`strict` has a private /tmp; `balanced` shares the host's"}
  Limits:
    type: [object, "null"]
    additionalProperties: false
    properties:
      memory_bytes: {$ref: Amount}
      cpus: {type: [number, "null"], minimum: 0}
      pids: {$ref: Amount, description: Processes and threads}
  Mount:
    type: object
    required: [path]
    properties:
      path: {type: string, pattern: ^/, description: A missing directory is created}
      mode: {enum: [overlay, rw, ro, null], description: "`overlay` is copy-on-write"}
      persist:
        description: >-
          Whether an overlay's layer is stored, which diff and commit need. An object also retains it after
          the session ends. Replies give a boolean
        type: [boolean, object, "null"]
        properties:
          enabled: {$ref: Switch}
          retain_seconds: {$ref: Amount}
          max_size_bytes: {$ref: Amount}
      map_owner: {$ref: Switch, description: Whether the owner's files become the session's own}
  SessionFields:
    type: object
    properties:
      workspace: {anyOf: [{$ref: Mount}, {type: "null"}]}
      overlays: {type: [array, "null"], maxItems: 16, items: {$ref: Mount}, description: More workspaces}
      profile: {enum: [strict, balanced, "", null]}
      binds:
        type: [array, "null"]
        maxItems: 64
        items:
          type: object
          required: [source]
          properties:
            source: {type: string, description: Must lie in `allowed_writable`}
            dest: {$ref: Text, description: By default the same as `source`}
            readonly: {$ref: Switch}
      extra_writable: {$ref: Texts, description: Paths to bind writable in place}
      hide: {$ref: Texts, description: Paths to mask}
      share_net: {$ref: Switch, description: "`false` leaves only a private loopback"}
      env_passthrough:
        description: Which of the daemon's variables the session gets
        type: [object, "null"]
        properties: {mode: {enum: [allow, deny, null]}, keys: {$ref: Texts}}
      uid: {$ref: UnixId}
      gid: {$ref: UnixId}
      uid_mode:
        description: Under `setpriv` the ids are real. Under `userns` they stand for the daemon's
        enum: [setpriv, userns, null]
      idle_timeout_seconds: {$ref: Amount, description: 0 is never}
      limits: {$ref: Limits}
  CreateRequest:
    description: >-
      `workspace` or `overlays` is required, at the top or under `isolation`. The nested form defaults to no
      stored layer, an idle timeout of 1800 s and a run timeout of 300 s; the flat form to a stored layer and
      no timeouts
    allOf: [{$ref: SessionFields}]
    properties:
      isolation: {anyOf: [{$ref: SessionFields}, {type: "null"}]}
    examples: [{workspace: {path: /workspace/repo}, share_net: false}]
  SessionBrief:
    type: object
    required: [session_id, status, created_at, last_run_at]
    properties:
      session_id: {type: string, format: uuid}
      status:
        description: A `dead` session has lost its sandbox. A `destroyed` one has ended, and is retained
        enum: [active, dead, destroyed]
      message: {type: string, description: Why it ended}
      workspace_lost:
        description: Present if a workspace has been removed, renamed or replaced. It names the path and the cause
        type: string
      created_at: {$ref: Time}
      last_run_at: {$ref: Time}
      idle_remaining_seconds: {$ref: Count}
      retain_remaining_seconds: {$ref: Count}
  SessionList:
    type: object
    required: [sessions]
    properties: {sessions: {type: array, items: {$ref: SessionBrief}}}
  Session:
    description: Its state, and the fields of its request with their defaults filled in
    allOf: [{$ref: SessionBrief}, {$ref: SessionFields}]
    required: [isolation, artifacts, profile, overlays, share_net, env_passthrough, uid_mode, idle_timeout_seconds]
    properties:
      isolation:
        type: object
        required: [profile, workspace]
        properties: {profile: {$ref: Profile}, workspace: {$ref: Mount}}
      artifacts:
        description: Null if no layer is stored
        type: [object, "null"]
        required: [diff_url, commit_url]
        properties: {diff_url: {type: string}, commit_url: {type: string}}
      usage:
        description: What a session with limits uses. Create leaves it out
        type: object
        properties: {memory_bytes: {$ref: Count}, cpu_microseconds: {$ref: Count}, pids: {$ref: Count}}
  RunRequest:
    type: object
    required: [code]
    properties:
      code: {type: string, minLength: 1, description: Shell code}
      envs: {$ref: Variables, description: For this run only}
      cwd: {$ref: Text, description: For this run only. A relative one starts at the workspace}
      stdin: {$ref: Text}
      timeout_seconds: {$ref: Amount, description: 0 is none. Ignored in the background}
      separate_stderr: {$ref: Switch, description: Otherwise it is merged into `stdout`}
      encoding: {$ref: Encoding}
      background: {$ref: Switch}
    examples: [{code: git status --short}]
  RunOnceRequest:
    allOf: [{$ref: RunRequest}]
    required: [session]
    properties: {session: {$ref: CreateRequest}, background: {enum: [false, null]}}
  RunStatus:
    type: object
    required: [session_id, run_id, running, started_at]
    properties:
      session_id: {type: string, format: uuid}
      run_id: {type: string, format: uuid}
      running: {type: boolean}
      started_at: {$ref: Time}
      finished_at: {$ref: Time}
      exit_code: {type: integer, description: -1 if it was stopped}
      reason: {$ref: StopReason}
      error: {type: string, description: Why the code did not exit by itself}
