prefixes:
  - responses:
      400: &malformed The request is malformed, or a path leads where the API does not go
      429: &crowded Too many file requests are in progress
      500: &failed The filesystem refused, as for permission denied or a full disk
  - path: /v1/filesystem/{uid}/{gid}
    suffix: AsIdentity
    responses: {400: *malformed, 429: *crowded, 500: *failed, 503: The daemon cannot take that identity}
  - path: /v1/isolated/session/{session_id}
    suffix: InSession
    responses:
      400: *malformed
      403: The mount is read-only, or the daemon refuses the caller
      404: There is no such session
      409: The session has ended
      413: The body is too large, or the write would take the layers past their cap
      429: *crowded
      500: *failed
      503: This host has no isolation

paths:
  /files/info:
    get:
      operationId: describeFiles
      summary: Describe files, without following symlinks
      parameters: [paths]
      responses:
        200: [EntriesByPath, By each path as it was given]
        404: &missing There is no such file, or no such session
  /files/search:
    get:
      operationId: searchFiles
      summary: Find files below a directory
      parameters:
        - path
        - name: pattern
          in: query
          description: A glob. With no `/` it matches the name, at any depth
          schema: {type: string, default: "**"}
      responses: {200: [Entries, Depth first], 404: *missing}
  /files/download:
    get:
      operationId: downloadFile
      summary: Read a file, a range of its bytes, or some of its lines
      parameters:
        - path
        - {name: offset, in: query, description: The first line, schema: {type: integer, minimum: 1}}
        - {name: limit, in: query, description: How many lines, schema: {type: integer, minimum: 1}}
        - {name: Range, in: header, description: Not with `offset` or `limit`, schema: {type: string}}
        - {name: If-Range, in: header, description: The `Last-Modified` date, schema: {type: string}}
      responses:
        200:
          description: The bytes, or with `offset` or `limit` the lines
          headers: {Last-Modified: {schema: {type: string}}, Content-Disposition: {schema: {type: string}}}
          content: {application/octet-stream: {}, text/plain: {}}
        206:
          description: The first range that holds a byte
          headers: {Content-Range: {required: true, schema: {type: string}}}
          content: {application/octet-stream: {}}
        404: *missing
        416: The range is malformed, or lies past the end
  /files/upload:
    post:
      operationId: uploadFiles
      summary: Write files
      description: A file takes its name only when it has arrived whole. Missing directories are made.
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              description: The two parts may repeat. The nth `metadata` goes with the nth `file`, and comes first
              type: object
              required: [metadata, file]
              properties:
                metadata:
                  allOf: [{$ref: Permissions}]
                  type: object
                  required: [path]
                  properties: {path: {type: string, minLength: 1}}
                file: {type: string, format: binary}
            encoding: {metadata: {contentType: application/json}}
      responses: {200: All are written}
  /files/mv:
    post:
      operationId: moveFiles
      summary: Move files and directories
      description: A destination that exists is replaced in a session, and gives 500 elsewhere.
      body: Moves
      responses: {200: All are moved, 404: *missing}
  /files/permissions:
    post:
      operationId: setPermissions
      summary: Set modes and owners
      body: PermissionsByPath?
      responses: {200: All are set}
  /files/replace:
    post:
      operationId: replaceText
      summary: Replace every occurrence of a text in files
      parameters:
        - name: verbose
          in: query
          description: "`true` asks for the counts, and is the default in a session"
          schema: {type: string}
      body: Replacements?
      responses:
        # OpenAPI cannot say that a body is optional.
        200: An empty body, or if `verbose` the JSON of the schema `ReplacementCounts`
        404: *missing
  /files:
    delete:
      operationId: deleteFiles
      summary: Delete files and symlinks
      parameters: [paths]
      responses: {200: None of them exists}
  /directories/list:
    get:
      operationId: listDirectory
      summary: List a directory
      parameters:
        - path
        - {name: depth, in: query, schema: {type: integer, minimum: 0, default: 1}}
      responses: {200: [Entries, Depth first], 404: *missing}
  /directories:
    post:
      operationId: makeDirectories
      summary: Make directories and their parents
      body: PermissionsByPath?
      responses: {200: All of them exist}
    delete:
      operationId: deleteDirectories
      summary: Delete directories and all in them
      parameters: [paths]
      responses: {200: None of them exists}

parameters:
  uid: {name: uid, in: path, required: true, schema: {type: integer, minimum: 0, maximum: 4294967294}}
  gid: {name: gid, in: path, required: true, schema: {type: integer, minimum: 0, maximum: 4294967294}}
  path: {name: path, in: query, required: true, schema: {type: string, minLength: 1}}
  paths: {name: path, in: query, description: May be repeated, schema: {$ref: Strings}}

schemas:
  Mode:
    description: Octal digits written as a decimal number, so 755 is rwxr-xr-x. In a request, 0 changes nothing
    type: [integer, "null"]
    minimum: 0
    maximum: 7777
  Entry:
    type: object
    required: [path, type, size, mode, owner, group, modified_at, created_at]
    properties:
      path: {type: string}
      type: {enum: [file, directory, symlink, other]}
      size: {$ref: Count}
      mode: {$ref: Mode, type: integer}
      owner: {type: string}
      group: {type: string}
      modified_at: {$ref: Time}
      created_at: {$ref: Time, description: The last change of status (ctime)}
  Entries: {type: array, items: {$ref: Entry}}
  EntriesByPath: {type: object, additionalProperties: {$ref: Entry}}
  Permissions:
    type: [object, "null"]
    properties:
      mode: {$ref: Mode}
      owner: {$ref: Text, description: A name or a number}
      group: {$ref: Text, description: A name or a number}
  PermissionsByPath: {type: object, additionalProperties: {$ref: Permissions}}
  Moves:
    type: array
    items: {type: object, required: [src, dest], properties: {src: {type: string}, dest: {type: string}}}
  Replacements:
    description: By path
    type: object
    additionalProperties:
      {type: object, required: [old], properties: {old: {type: string, minLength: 1}, new: {$ref: Text}}}
  ReplacementCounts:
    description: By path
    type: object
    additionalProperties: {type: object, required: [replacedCount], properties: {replacedCount: {$ref: Count}}}
