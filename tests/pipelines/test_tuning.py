"""A sweep's parts, without Ray running. Each addition to Tune is shown beside what it mends."""

import math
from types import SimpleNamespace

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search.optuna import OptunaSearch
from ray.tune.search.sample import Domain

from vistaray import InputError
from vistaray.models.dman.config import DmanConfig
from vistaray.models.vistanet.config import VistaNetConfig
from vistaray.pipelines.tuning.records import BEST_SCORE, EPOCH, EPOCH_SCORE, Ranking, Record
from vistaray.pipelines.tuning.search import PresetFirstSearch, PresetSparingScheduler
from vistaray.pipelines.tuning.spaces import distributions_of, search_space


def test_margin_negatives_and_sizes_are_in_tunes_own_space():
    space = search_space(DmanConfig(), None, fixed={"dropout"})
    assert all(isinstance(domain, Domain) for domain in space.values())
    assert "dropout" not in space
    distributions = distributions_of(space)
    assert distributions["margin"] == FloatDistribution(0.1, 0.6)
    assert distributions["negatives"] == IntDistribution(1, 8)
    assert distributions["hidden_size"] == CategoricalDistribution([64, 128, 256])
    assert distributions["lr"].log


def test_a_range_includes_both_ends():
    given = {"negatives": {"low": 2, "high": 16, "log": True}, "margin": {"low": 0, "high": 0}}
    assert distributions_of(search_space(DmanConfig(), given, set())) == {
        "negatives": IntDistribution(2, 16, log=True),
        "margin": FloatDistribution(0, 0),
    }


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"margin": {"low": 0.5, "high": 0.1}}, "above high"),
        ({"margin": {"low": 0, "high": 1, "log": True}}, "above 0"),
        ({"calibrate": {"low": False, "high": True}}, "list of choices"),
        ({"margin": {"low": 0, "high": 1, "step": 0.1}}, "list of choices"),
    ],
)
def test_a_wrong_range_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        search_space(DmanConfig(), given, set())


def test_the_preset_comes_first_even_where_optuna_refuses_it():
    space = {"negatives": tune.choice([1, 8])}
    preset = {"negatives": 3}
    rays = OptunaSearch(metric=BEST_SCORE, mode="max", points_to_evaluate=[preset])
    rays.set_search_properties(None, None, space)
    with pytest.raises(ValueError, match="not in"):
        rays.suggest("a")

    ours = PresetFirstSearch(preset, seed=0)
    ours.set_search_properties(None, None, space)
    assert ours.suggest("a") == {"negatives": 3, "trial": 0}
    ours.on_trial_complete("a", {BEST_SCORE: 0.5})
    assert ours.suggest("b") in ({"negatives": 1, "trial": 1}, {"negatives": 8, "trial": 1})


def test_optuna_learns_from_the_scores_and_not_from_failures():
    search = PresetFirstSearch({"margin": 0.1}, seed=0)
    search.set_search_properties(None, None, {"margin": tune.uniform(0, 1)})
    margins = []
    for number in range(40):
        margin = search.suggest(str(number))["margin"]
        margins.append(margin)
        result = {BEST_SCORE: -abs(margin - 0.7)}
        if number % 7 == 1:  # a promising first epoch, and then the loss became infinite
            result = {BEST_SCORE: 1 - margin, "error": "diverged"}
        search.on_trial_complete(str(number), result)
    assert sorted(margins[20:])[10] == pytest.approx(0.7, abs=0.1)


def test_asha_stops_a_lagging_trial_but_never_the_preset():
    def decisions(scheduler):
        made = []
        for number, score in ((1, 0.9), (0, 0.2), (2, 0.2)):
            trial = SimpleNamespace(trial_id=str(number), config={"trial": number})
            scheduler.on_trial_add(None, trial)
            made.append(scheduler.on_trial_result(None, trial, {EPOCH: 2, EPOCH_SCORE: score}))
        return made

    rays = ASHAScheduler(EPOCH, EPOCH_SCORE, "max", grace_period=2, reduction_factor=2)
    assert decisions(rays) == ["CONTINUE", "STOP", "STOP"]
    ours = PresetSparingScheduler(epochs=8, on_controller=lambda controller: None)
    assert decisions(ours) == ["CONTINUE", "CONTINUE", "STOP"]


def test_no_other_score_stands_in_for_the_chosen_one():
    ranking = Ranking(DmanConfig(), "link_auc")
    without = Record(0, {}, "finished", [{"map": 0.99}], {"map": 0.99})
    undefined = Record(1, {}, "finished", [], {"link_auc": math.nan})
    stopped = Record(2, {}, "stopped", [{"link_auc": 0.8}, {"link_auc": 0.7, "map": 0.99}])
    finished = Record(3, {}, "finished", [{"link_auc": 0.9}], {"link_auc": 0.6, "map": 0.1})
    failed = Record(4, {}, "failed", [{"link_auc": 1.0}], error="diverged")
    assert ranking.scored([without, undefined, stopped, finished, failed]) == [
        (stopped, 0.8),
        (finished, 0.6),
    ]
    assert ranking.best([without, stopped, finished, failed]) is finished
    assert ranking.best([without, stopped, failed]) is stopped
    assert ranking.best([without, undefined, failed]) is None


def test_a_lower_loss_wins_and_the_earlier_trial_wins_a_tie():
    losses = {2: 0.3, 1: 0.3, 0: 0.5}
    records = [Record(n, {}, "finished", [], {"loss": loss}) for n, loss in losses.items()]
    assert Ranking(VistaNetConfig(), "loss").best(records).number == 1
