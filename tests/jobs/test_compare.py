import pytest

import vistaray
from tests.support import QUICK_DMAN, QUICK_VISTANET, children, client_for, read_rows


@pytest.mark.parametrize("model", ["vistanet", "dman"])
def test_compare_prints_the_papers_table(model, ray_session, reviews, social, store):
    if model == "vistanet":
        rows = [
            row | {"group": ["Leeds", "York"][n % 2]}
            for n, row in enumerate(read_rows(reviews)[:140])
        ]
        result = vistaray.compare(
            model, rows, set=QUICK_VISTANET | {"epochs": 1}, seeds=2, name="compared", storage=store
        )
        assert (
            result.markdown.startswith("| Variant | Leeds | York | accuracy | macro_f1 |")
            and len(result.variants) == 10
        )
        assert result.variants["BiGRU"]["loss"]["std"] > 0
        # All differ, except that the average of one photo is also its maximum.
        assert len({scores["loss"]["mean"] for scores in result.variants.values()}) == 8
    else:
        result = vistaray.compare(
            model, social, link_by="owner", set=QUICK_DMAN, seeds=1, name="compared", storage=store
        )
        maps = {name: scores["map"]["mean"] for name, scores in result.variants.items()}
        assert maps.keys() > {"CCA", "Triplet", "Triplet+Text", "DMAN", "Control: no links"}
        assert maps["Control: plain classifier"] > 0.9 > maps["Control: shuffled photos"] + 0.2
        assert "micro_recall" in result.markdown and "p_at_10_distance" in result.markdown
    assert len(children(store, result.run_id)) == len(result.variants) * result.seeds
    assert not client_for(store).search_registered_models("name = 'compared'")
