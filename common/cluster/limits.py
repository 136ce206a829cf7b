"""How long ranks wait for each other."""

from common.config.schema import WatchdogConfig

_FOR_EVER_S = 20 * 24 * 3600  # still fits a 32-bit count of milliseconds


def busy_timeout_s(watchdog: WatchdogConfig) -> float:
    """How long a rank that is alive may compile, load or save."""
    return min(_FOR_EVER_S, max(3600, 10 * watchdog.timeout_s)) if watchdog.timeout_s else _FOR_EVER_S


def transport_timeout_s(watchdog: WatchdogConfig) -> float:
    """The frameworks' own timeouts are a backstop: they name no culprit, so the watchdog must speak first."""
    return busy_timeout_s(watchdog) + 300
