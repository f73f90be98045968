"""The papers' comparisons and our controls, each as a change to the settings."""

from typing import Any

from vistaray.pipelines.training.prepared import Prepared

PLAIN = "Control: plain classifier"
Variants = dict[str, dict[str, Any]]


def _reviews(config: Any, photos: bool) -> Variants:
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
    variants: Variants = {name: settings | no_photos for name, settings in ladder.items()}
    if photos:
        variants["+ visual attention (VistaNet)"] = {"attention": "visual"} | no_photos
        if config.photo_path == "gate":
            variants["+ gated photo path"] = {}
        for name, settings in bases.items():
            variants |= {
                f"{name} + {pool}-pooled photos": settings | {"photo_path": pool}
                for pool in ("average", "max")
            }
        variants["Control: shuffled photos"] = {"shuffle_photos": True}
    return variants | {PLAIN: {}}


def _photos(config: Any, scores_links: bool) -> Variants:
    """All are judged as in the paper, by a classifier on the embedding alone."""
    # Without a tag loss, tag scores cannot say which epoch is best.
    triplet = {"tag_weight": 0.0} | ({"metric": "link_auc"} if scores_links else {})
    variants: Variants = {
        "CCA": {"embedder": "cca"},
        "Triplet": {"attention": False} | triplet,
        "Triplet+Text": {"attention": False},
        "DMAN": {},
        "Control: no links": {"link_weight": 0.0, "neighbour_tags": 0.0},
        "Control: shuffled photos": {"shuffle_photos": True},
        PLAIN: {"embedder": "plain"},
    }
    variants = {name: settings | {"classifier": "embedding"} for name, settings in variants.items()}
    return variants | ({"DMAN with its full classifier": {}} if config.classifier == "full" else {})


def variants_for(config: Any, prepared: Prepared) -> Variants:
    if config.model == "vistanet":
        return _reviews(config, prepared.bundle.backbone is not None)
    return _photos(config, len(prepared.data.held_out["valid"]) > 1)
