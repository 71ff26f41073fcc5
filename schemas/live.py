"""The events in which a model's text reaches a client while it arrives."""

from .base import Frozen


class TextEvent(Frozen):
    """A change to the text of one message that a model is writing."""

    run_id: str
    """The run that asked the model, which may be a child workflow."""
    task: str
    message: str
    """Tells the messages of a run and its children apart. It stays the same when a request is made again."""


class Token(TextEvent):
    """More text, to append to the message. It may hold several of the model's tokens."""

    text: str


class Reset(TextEvent):
    """The message's text so far is void, as when its request has failed. Any further tokens start it anew."""
