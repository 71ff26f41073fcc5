# The stock poll rates allow each shard only a few steps a second.
history.transferProcessorMaxPollRPS:
  - value: 1000
history.timerProcessorMaxPollRPS:
  - value: 1000
# Otherwise no timer, retry or timeout fires in under a second.
history.timerProcessorMaxTimeShift:
  - value: 50ms
# Otherwise a run that keeps losing its worker waits up to ten minutes for the next one.
history.workflowTaskRetryMaxInterval:
  - value: 30s
# A worker takes its own next step without a trip through the queue.
system.enableActivityEagerExecution:
  - value: true
frontend.enableServerVersionCheck:
  - value: false
