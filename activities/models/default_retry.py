"""The settings' `[retry]`, which a run pins for its tasks that have no `retry_policy`."""

from ...compiler.durations import parse_duration
from ...runtime.model_settings import RetrySettings
from ...runtime.project import SETTINGS_FILE
from ...schemas.errors import RefusedError
from ...schemas.plan import RetryRules


def default_retry(settings: RetrySettings) -> RetryRules:
    """Raises `RefusedError` for a wait that is not a duration."""
    waits = {}
    for name in ("initial_backoff", "max_backoff", "rate_limit_min_wait"):
        try:
            nanoseconds = parse_duration(getattr(settings, name) or "0")
        except ValueError as error:
            raise RefusedError(f"{SETTINGS_FILE}: retry.{name}: {error}") from None
        if nanoseconds > 0:
            waits[name] = nanoseconds / 1e9
    return RetryRules(max_attempts=settings.max_attempts, jitter=settings.jitter, **waits)
