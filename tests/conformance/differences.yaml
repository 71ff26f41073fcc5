# The recorded cases in which contenox silently gives a wrong result, each with the right value and the reason.
# The recordings in cases/ stay as they were made.

# By the case's name. Each key under `expect` replaces that key of the recording.
chains: {}

# By the template and its data. `expect` replaces the recorded output.
templates: []
