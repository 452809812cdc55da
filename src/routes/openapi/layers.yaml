prefixes:
  - path: /v1/isolated/session/{session_id}
    responses:
      400: The request is malformed, or the session has no such overlay
      404: There is no such session, or it has no stored layer
      500: I/O failed
      503: This host lacks what that needs

paths:
  /changes:
    get:
      operationId: listChanges
      summary: List what the session has changed
      parameters: [overlay]
      responses:
        200: [ChangeList, Sorted by path]
        409: The layer cannot be read safely, or went with its session
        413: There are too many changes to list
  /diff:
    get:
      operationId: getDiff
      summary: Download the session's changes
      parameters:
        - overlay
        - {name: format, in: query, schema: {enum: [tar, patch], default: tar}}
      responses:
        200:
          description: >-
            An OCI image layer, or a patch for `git apply` whose leading `# skipped` lines name what git cannot
            express. If reading fails part way, the connection is cut
          content: {application/gzip: {}, text/x-diff: {}}
        409: The layer cannot be exported, as when it holds a file named `.wh.*`
        413: The diff exceeds `diff_max_bytes`
  /commit:
    post:
      operationId: commit
      summary: Write the session's changes to its workspace
      parameters: [overlay]
      body: CommitRequest?
      responses:
        200: [CommitReport, What was written]
        409: "`COMMIT_CONFLICT` with `conflicts`, `SESSION_BUSY`, `SESSION_ENDED` or `LAYER_REFUSED`"
        503: Commit is turned off, or this host has no isolation
  /reset:
    post:
      operationId: reset
      summary: Go back to a fresh session under the same id
      responses:
        200: Its files, shell and processes are as new
        409: &ended The session has ended
  /refresh:
    post:
      operationId: refresh
      summary: See edits that were made to the workspace from outside the daemon
      responses:
        200: The session sees the workspace as it is, except for files and directories that it has open
        409: *ended
  /checkpoints:
    post:
      operationId: createCheckpoint
      summary: Save the session's files and shell state
      responses:
        201: [Checkpoint, The checkpoint]
        409: &busy The session has ended, or stayed busy for `commit_wait`
        413: The checkpoint would take the layers past their cap
        429: There are `max_checkpoints` checkpoints, or `upper_total_max_bytes` is reached
    get:
      operationId: listCheckpoints
      summary: List the session's checkpoints
      responses:
        200: [CheckpointList, Oldest first]
        409: *ended
  /checkpoints/{checkpoint_id}:
    delete:
      operationId: deleteCheckpoint
      summary: Delete a checkpoint
      responses:
        200: It is gone
        404: &unknown There is no such session or checkpoint
        409: *ended
  /rollback:
    post:
      operationId: rollback
      summary: Go back to a checkpoint
      description: Running processes are killed. The other checkpoints stay valid.
      body: RollbackRequest
      responses: {200: The files and shell state are the checkpoint's, 404: *unknown, 409: *ended}
  /fork:
    post:
      operationId: fork
      summary: Make independent copies of the session
      body: ForkRequest?
      responses:
        201: [Forks, The new sessions]
        404: *unknown
        409: *busy
        413: The body is too large, or the layers would outgrow their cap
        429: They would exceed `max_sessions`, or `upper_total_max_bytes` is reached, so none was made
  /watch:
    get:
      operationId: watchChanges
      summary: Follow changes to the session's files
      parameters: [overlay, sse]
      responses:
        200: [events, WatchEvent, Until the session ends]
        409: *ended
        429: There are too many watchers

parameters:
  checkpoint_id: {name: checkpoint_id, in: path, required: true, schema: {type: string}}
  overlay:
    name: path
    in: query
    description: Picks one overlay by its path. By default a read takes the first, and a commit all
    schema: {type: string}

schemas:
  Change: {enum: [added, modified, deleted]}
  FileType: {enum: [file, directory, symlink, fifo, device, socket]}
  ChangeList:
    type: object
    required: [changes]
    properties:
      changes:
        type: array
        items:
          type: object
          required: [path, change, type, size]
          properties:
            path: {type: string, description: Relative to the workspace}
            change: {$ref: Change}
            type: {$ref: FileType}
            size: {$ref: Count}
  CommitRequest:
    type: object
    additionalProperties: false
    properties:
      strategy:
        description: >-
          `overwrite` is the default. `fail-on-conflict` writes nothing if a path has changed in the workspace
          since the session began, was reset, or last committed that path
        enum: [overwrite, skip-existing, fail-on-conflict, null]
      paths: {$ref: Texts, minItems: 1, description: "Only these, relative to the workspace"}
      reset_upper_after: {$ref: Switch, description: Starts an empty layer afterwards}
  CommitReport:
    type: object
    required: [added, modified, deleted, skipped, dropped]
    properties:
      added: {$ref: Count}
      modified: {$ref: Count}
      deleted: {$ref: Count}
      skipped: {$ref: Count}
      dropped:
        description: What was left out, such as a setuid bit
        type: array
        items: {type: object, required: [path, what], properties: {path: {type: string}, what: {type: string}}}
  Checkpoint:
    type: object
    required: [checkpoint_id, created_at]
    properties: {checkpoint_id: {type: string}, created_at: {$ref: Time}}
  CheckpointList:
    type: object
    required: [checkpoints]
    properties: {checkpoints: {type: array, items: {$ref: Checkpoint}}}
  RollbackRequest:
    type: object
    required: [checkpoint_id]
    properties: {checkpoint_id: {type: string}}
  ForkRequest:
    type: object
    additionalProperties: false
    properties:
      checkpoint_id: {$ref: Text, description: By default the present state}
      count: {type: [integer, "null"], minimum: 1, default: 1}
  Forks:
    type: object
    required: [sessions]
    properties: {sessions: {type: array, items: {$ref: Session}}}
  WatchEvent:
    type: object
    required: [type, timestamp]
    properties:
      type:
        description: After `missed`, list the changes again. `error` is last
        enum: [init, ping, change, missed, error]
      timestamp: {type: integer, description: Unix milliseconds}
      text: {type: string, description: "In `init`, the session's id"}
      path: {type: string, description: Relative to the workspace}
      change: {$ref: Change}
      file_type: {$ref: FileType}
      reason: {type: string, description: Why changes were missed}
      error: {$ref: Failure}
