"""The activity side of asks: creating one, checking an answer, and calling the webhook."""
