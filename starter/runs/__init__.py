"""Client-side operations on runs: start, read, answer, retry, fork and list."""
