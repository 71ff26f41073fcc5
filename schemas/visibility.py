"""The names under which runs are published to Temporal, so that looking at them needs no worker."""

CHAIN_WORKFLOW = "ChainWorkflow"
TASK_WORKFLOW = "TaskWorkflow"

MEMO_SUMMARY = "chainwright"
MEMO_REQUEST = "chainwright_request"
MEMO_SCOPE = "chainwright_scope"
"""The scope of the run's caller. A run without it belongs to the `network_scope` setting."""

CHAIN_ATTRIBUTE = "ChainwrightChain"
STATUS_ATTRIBUTE = "ChainwrightStatus"
WAITING_ATTRIBUTE = "ChainwrightWaitingFor"
SEARCH_ATTRIBUTES = {CHAIN_ATTRIBUTE: "Keyword", STATUS_ATTRIBUTE: "Keyword", WAITING_ATTRIBUTE: "Keyword"}
