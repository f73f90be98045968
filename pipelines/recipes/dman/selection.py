"""Which scores a table's validation rows can give, to choose an epoch or a trial by."""

from vistaray.models.dman.data import SocialPhotos
from vistaray.models.dman.scores import FEWEST_PAIRS, can_score_links
from vistaray.models.errors import InputError

NEEDS = {
    "map": "labels on training and validation rows",
    "macro_f1": "labels on training and validation rows",
    "micro_f1": "labels on training and validation rows",
    "tag_map": "a validation row with a tag that training rows have too",
    "p_at_50": "over 50 labelled validation rows, and a label that is also a tag",
    "tag_p_at_50": "over 50 tagged validation rows",
    "link_auc": f"at least {FEWEST_PAIRS} held-out links",
}
# The same measure by the other kind of annotation, for a table that lacks the kind asked for.
STAND_INS = {"map": "tag_map", "tag_map": "map", "p_at_50": "tag_p_at_50"}


def usable_metrics(data: SocialPhotos) -> list[str]:
    labelled = data.labelled("valid")
    tagged = data.tagged("valid")
    asked_labels, _ = data.truth(labelled).label_queries()
    usable = dict.fromkeys(
        ("map", "macro_f1", "micro_f1"), bool(data.shape.labels and len(labelled))
    )
    usable["tag_map"] = len(tagged) > 0
    usable["p_at_50"] = len(labelled) > 50 and bool(asked_labels)
    usable["tag_p_at_50"] = len(tagged) > 50
    usable["link_auc"] = can_score_links(data.held_out["valid"])
    return [metric for metric, is_usable in usable.items() if is_usable]


def usable_metric(metric: str, data: SocialPhotos) -> str:
    usable = usable_metrics(data)
    for candidate in (metric, STAND_INS.get(metric)):
        if candidate in usable:
            return candidate
    if not usable:
        raise InputError(
            "No validation row has a tag or label that training rows have too, so nothing can be "
            "scored. Add more tagged rows."
        )
    raise InputError(
        f"The metric {metric} needs {NEEDS[metric]}. This table can give {', '.join(usable)}."
    )
