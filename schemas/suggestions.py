"""What messages and a new project's files suggest to someone who has not chosen yet."""

SUGGESTED_MODEL = "openai/gpt-6-luna"
