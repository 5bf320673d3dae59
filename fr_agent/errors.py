"""Errors that a user can act on."""


class AgentError(Exception):
    """A failure with a cause to state and, where there is one, a next step."""

    def __init__(self, message: str, advice: str = "") -> None:
        super().__init__(message)
        self.advice = advice


class ConfigError(AgentError):
    """A setting is unknown or has a value that cannot be used."""


class DumpError(AgentError):
    """A Flight Recorder dump is malformed, unsafe or beyond a limit."""


class ProtocolError(AgentError):
    """A client sent a message that the daemon refuses."""
