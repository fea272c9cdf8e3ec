"""Warn of the settings that a target does not hold."""

from collections.abc import Iterable

from reshard.errors import some

_MOST = 200


def names(settings: Iterable[str]) -> str:
    return some((name[:80] for name in settings), _MOST)


def unknown_settings(target: str, config: Iterable[str] = (), saved: Iterable[str] = ()) -> list[str]:
    """One warning for them all, or none. Values are not shown: a saved setting can be a secret."""
    places = {"config.json sets": names(config), "the checkpoint was saved with": names(saved)}
    if not any(places.values()):
        return []
    listed = ", and ".join(f"{place} {held}" for place, held in places.items() if held)
    return [f"Some settings have no counterpart that reshard knows in {target}, so any effect is lost there: {listed}."]
