"""The VistaNet paper's comparisons and our controls."""

from typing import Any

from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.pipelines.recipes.base import Variant
from vistaray.pipelines.recipes.vistanet.plain import plain_scores

Variants = dict[str, dict[str, Any]]  # from a title to a change of settings


def variants(config: VistaNetConfig, photos: bool) -> dict[str, Variant]:
    no_photos = {"photo_path": "none"}
    if config.reader == "words":
        flat: dict[str, Any] = {"hierarchy": False, "attention": "none"}
        han = {"attention": "text"}
        bases: Variants = {"BiGRU": flat, "HAN": han}
        ladder: Variants = {
            "BiGRU": flat,
            "+ hierarchy": {"attention": "none"},
            "+ text attention (HAN)": han,
        }
    else:
        bases = {
            "Mean of sentences": {"attention": "none"},
            "Text attention": {"attention": "text"},
        }
        ladder = dict(bases)
    changes: Variants = {name: settings | no_photos for name, settings in ladder.items()}
    if photos:
        changes["+ visual attention (VistaNet)"] = {"attention": "visual"} | no_photos
        if config.photo_path == "gate":
            changes["+ gated photo path"] = {}
        for name, settings in bases.items():
            changes |= {
                f"{name} + {pool}-pooled photos": settings | {"photo_path": pool}
                for pool in ("average", "max")
            }
        changes["Control: shuffled photos"] = {"shuffle_photos": True}
    listed = {title: Variant(settings) for title, settings in changes.items()}
    return listed | {"Control: plain classifier": Variant(control=plain_scores, iterates=False)}
