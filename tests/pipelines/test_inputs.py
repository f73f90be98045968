import numpy as np
import pytest

from vistaray import InputError
from vistaray.models.dman.config import DmanConfig
from vistaray.models.ragged import Ragged
from vistaray.models.vistanet.config import PAPER, VistaNetConfig
from vistaray.pipelines.inputs.settings import as_yaml, resolve_config
from vistaray.pipelines.inputs.tables import Reading, Row
from vistaray.pipelines.recipes.dman import links
from vistaray.pipelines.recipes.vistanet.glove import read_glove
from vistaray.pipelines.recipes.vistanet.sentences import Sentences, split_sentences


def test_settings_apply_preset_then_yaml_then_set(tmp_path):
    (file := tmp_path / "c.yaml").write_text("lr: 1e-2\nepochs: 3\n")
    config = resolve_config(VistaNetConfig, "paper", file, ["epochs=4", "hierarchy=false"])
    assert (config.hidden_size, config.lr, config.epochs, config.hierarchy) == (50, 0.01, 4, False)
    file.write_text(as_yaml(config))
    assert resolve_config(VistaNetConfig, "default", file) == config


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("marginn=1", "Did you mean 'margin'"),
        ("epochs=0", "epochs=0.*greater than"),
        ("lr=fast", "lr=fast"),
        ("lr=nan", "lr=nan"),
        ("seed", "KEY=VALUE"),
        ("metric=mop", "'map'"),
    ],
)
def test_a_wrong_setting_is_named(setting, message):
    with pytest.raises(InputError, match=message):
        resolve_config(DmanConfig, "default", None, [setting])


def test_sentences_in_any_script_and_cut_text_is_counted():
    assert split_sentences("菜很好吃。服务很差！\nMr. Li left. ") == [
        "菜很好吃。",
        "服务很差！",
        "Mr. Li left.",
    ]
    config = VistaNetConfig(**PAPER | {"max_sentences": 2, "max_words": 3})
    sentences = Sentences.of(["Fine. Good.", "", "One. Two. Three.", "Far too many words"], config)
    assert sentences.of_review.lengths.tolist() == [2, 1, 2, 1] and sentences.reviews_cut([]) == 2


def test_glove_fills_known_words_and_names_a_bad_line(tmp_path):
    (file := tmp_path / "glove.txt").write_text("the 1 2\r\ncafé 3 4\n")
    vectors = read_glove(str(file), ["", "café", "zzz"])
    assert vectors[1].tolist() == [3, 4] and 0 < abs(vectors[[0, 2]]).max() <= 0.5
    file.write_text("the 1 2\ncafé 3\n")
    with pytest.raises(InputError, match="line 2"):
        read_glove(str(file), ["café"])


def test_links_to_unknown_ids_and_duplicate_ids_are_named(table, capsys):
    rows = [Row(f"row {n}", name) for n, name in enumerate(["007", "8", "9"])]
    pairs = table([{"source": "007", "target": 8}, {"source": "9", "target": "gone"}])
    assert links.from_table(pairs, rows, Reading()).values.tolist() == [0, 1]
    assert "'gone' at table.jsonl, line 2" in capsys.readouterr().err
    with pytest.raises(InputError, match="No link"):
        links.from_table(pairs, rows[2:], Reading())
    with pytest.raises(InputError, match="row 3: id '8' is also at row 1"):
        links.from_table(pairs, [*rows, Row("row 3", "8")], Reading())


@pytest.mark.parametrize("linked_rows", [150, 200])
def test_no_held_out_link_is_trained_on(linked_rows):
    rng, sides = np.random.default_rng(0), np.array(["train"] * 150 + ["valid", "test"] * 25)
    pairs = [rng.choice(linked_rows, 2, replace=False) for _ in range(600)]
    trained, held = links.divide(Ragged.of([*pairs, *(pair[::-1] for pair in pairs)]), sides, 0.05)
    used = {frozenset(pair) for pair in trained.members.values.reshape(-1, 2)}
    assert len(used) > 250 and trained.members.values.max() < 150
    assert min(map(len, held.values())) >= 10
    assert not used & {frozenset(pair) for pairs in held.values() for pair in pairs}
    assert "test" not in sides[held["valid"]]
