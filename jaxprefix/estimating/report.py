"""The object that `jaxprefix estimate` prints."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxprefix.estimating.cards import card_named
from jaxprefix.estimating.remedies import find_remedy
from jaxprefix.estimating.walk import walk
from jaxprefix.training.config import load_config

__all__ = ["estimate"]

logger = logging.getLogger(__name__)


def estimate(config: str | Path | Mapping[str, Any], *overrides: str, device: str, devices: int = 1) -> dict[str, Any]:
    """Rehearse the run that `train` would make of `config` and `overrides`, on `devices` cards of the kind `device`."""
    card = card_named(device)
    settings = load_config(config, overrides)
    first = walk(settings, card, devices)
    counts = first.counts
    holders = sorted(first.peak.holders.items(), key=lambda holder: -holder[1])
    report: dict[str, Any] = {
        "device": card.name,
        "devices": devices,
        "peak_gb": _gigabytes(first.peak.total),
        "limit_gb": _gigabytes(card.platform.memory),
        "fits": first.peak.total <= card.platform.memory,
        "slots_per_token": round(counts.slots / counts.tokens, 3) if counts.tokens else None,
        "memory_gb": {name: _gigabytes(size) for name, size in holders if _gigabytes(size)},
        "decoding_step": counts.decoding(),
    }
    if report["fits"]:
        return report
    remedy = find_remedy(settings, first, card, devices)
    if remedy is None:
        advice = "Use more devices or a larger card: mesh.fsdp and mesh.tensor share the weights out."
        logger.warning("The run does not fit, and no change of its settings was found that makes it fit. %s", advice)
        return report | {"would_fit_with": None, "advice": advice}
    changes, fitting = remedy
    words = [f"{key}={json.dumps(value)}" for key, value in changes.items()]
    advice = f"With {' '.join(words)} it takes {_gigabytes(fitting.peak.total)} GB."
    logger.warning("The run does not fit. %s", advice)
    return report | {"would_fit_with": words, "advice": advice}


def _gigabytes(size: int) -> float:
    return round(size / 1e9, 3)
