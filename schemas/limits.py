"""Every fixed limit, in one place. `docs/reference/limits.md` states them for users."""

KIB = 1024
MIB = 1024 * KIB

DEFINITION_BYTES = 4 * MIB
TASKS = 1_000
TASK_ID_CHARS = 128
NESTING = 100
VALUE_BYTES = 64 * MIB
"""An input, a tool result, a model reply or a rendered template."""
ATTACHMENT_BYTES = 32 * MIB
ATTACHMENTS = 100
"""The files of one run's start, one task or one tool result."""
REQUEST_FILE_BYTES = 128 * MIB
"""All the files in one request to a model."""
FILE_NAME_CHARS = 200
PDF_PAGES = 2_000
PDF_SECONDS = 120
PDF_MEMORY_BYTES = 1024 * MIB
PDF_READERS = 2
"""How many PDFs one process has read at the same time."""
TEMPLATE_SECONDS = 20
TEMPLATE_MEMORY_BYTES = 2048 * MIB
CALLS_PER_REPLY = 512
AGENT_TURNS = 1_000
MCP_SERVERS = 100
PROVIDER_TOOLS = 2_000
OPENAPI_BYTES = 32 * MIB
LISTING_BYTES = 16 * MIB
"""The descriptions and schemas of one MCP server's or OpenAPI service's tools."""
ERROR_CHARS = 8_000
INLINE_BYTES = 1 * KIB
"""A value up to this size travels in the workflow history; a larger one travels as a digest."""
WARNINGS = 8
"""How many warnings one attempt keeps, and how many a child workflow passes to its parent."""
UNBOUNDED_MODEL_CALLS = 100
"""The budget of a run that has none of its own and could call models without end."""
RECURSIVE_TOOL_CALLS = 1_000
"""The budget of a run that has none of its own and can call itself."""
LOSSES = 5
"""How often one call may lose its worker before an operator is asked."""
MODEL_REQUESTS = 1_000
"""The most that a `retry_policy` can ask for."""
BACKOFF_SECONDS = 24 * 3600
WAIT_FOR_WORKER_SECONDS = 7 * 24 * 3600
"""How long a step waits for a worker that has its credentials and its store."""
ASK_SECONDS = 7 * 24 * 3600
"""How long an ask stays open unless it says otherwise."""
APPROVERS = 100
QUORUM = 20
REMINDERS = 10
NAME_CHARS = 100
"""An approver's name."""
REASON_CHARS = 1_000
ANSWER_BYTES = 256 * KIB
"""One signal's payload."""
WAIT_DAYS = 3650
"""The longest `sleep`, and the latest expiry of a `wait`."""
EVENT_BYTES = 256 * KIB
EVENT_NAME_CHARS = 200
"""An event's name, key or id."""
EVENT_KEPT_SECONDS = 7 * 24 * 3600
EVENTS_KEPT = 1_000
"""How many events of one name and key are kept for one run, or for one scope."""
CHAIN_NAME_CHARS = 200
"""What Temporal shows of a chain's id."""
ROUNDS = 6
REPORTED_TASKS = 2_000
"""The simulations of a chain or a sweep that one report covers."""
TRIALS = 10_000
PARALLEL_TRIALS = 64
VARIED_INPUTS = 50
CHOICES = 200
"""The values of one input that a study picks from."""
COMPARED_VALUES = 5_000_000
"""A calibration's measured values times its `max_evaluations`."""
RUN_ID_BYTES = 200
REQUEST_BYTES = 8 * MIB
"""The body of a request to the HTTP API."""
LIVE_CHARS = 100_000
"""How much of a reply is streamed to clients."""
LIVE_REPLIES = 16
"""How many replies of one run and its children a worker streams at once."""
LONG_POLL_SECONDS = 300
MCP_WAIT_SECONDS = 20
"""How long an MCP call waits for its run. A client that times out first would never learn the run's id."""
RUNS_SEARCHED = 10_000
"""How many ended runs the HTTP API reads through to list one scope's."""
LABELS = 16
"""The keywords of this many labels fit the 2 KiB that Temporal allows a search attribute."""
LABEL_KEY_CHARS = 64
LABEL_VALUE_CHARS = 200
STEPS_SHOWN = 50
"""How many steps `show` gives unless it is asked for another number."""
EVALUATION_CASES = 10_000
BATCH_ID_BYTES = 150
BATCH_CONCURRENCY = 200
BATCH_LINES_AHEAD = 1_000
"""How far a batch continues past its first unfinished line."""
BATCH_LINES_WAITING = 200
"""Lines that can wait for people without taking up a batch's concurrency."""
SCHEDULE_BYTES = 128 * KIB
"""The input and vars of a schedule, which travel in each of its runs' histories."""
PAYLOAD_BYTES = 1 * MIB
"""What goes to or from a user's own workflow or activity. It is half of Temporal's limit, to leave room for a codec."""
CALL_DEPTH = 10
"""How deep `call` and `map` may nest."""
MAP_ITEMS = 100_000
MAP_CONCURRENCY = 200
CHILD_WORKFLOWS = 200
"""The number of different workflows that one run can reach through `call` and `map`."""
FILE_READ_BYTES = 1 * MIB
"""This and the next five are the built-in tools' defaults, which `tools_policies` can change."""
FILE_OUTPUT_BYTES = 32 * KIB
WALK_ENTRIES = 100_000
COMMAND_OUTPUT_BYTES = 1 * MIB
RESPONSE_BYTES = 1 * MIB
REQUEST_BODY_BYTES = 256 * KIB
FILE_TOOL_MEMORY_BYTES = 2048 * MIB
COMMAND_CHARS = 100_000
REDIRECTS = 10
WEB_ATTEMPTS = 10

HEARTBEAT_TIMEOUT_SECONDS = 3
"""The `heartbeat_timeout_seconds` of the embedded server, and of runs that were started without that setting."""
