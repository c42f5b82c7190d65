import numpy as np
import pytest

from tests.support import config_file
from transformer_jax.config import load_config, recipe
from transformer_jax.config.recipes import RECIPES, read_draft
from transformer_jax.errors import InputError
from transformer_jax.models import ModelConfig


@pytest.mark.parametrize("name", [path.stem for path in RECIPES.glob("*.py")])
def test_every_recipe_loads(name):
    assert load_config(name, {"train.steps": "3"}).train.steps == 3


def test_base_is_the_papers_recipe():
    base = load_config("base")
    assert base.model == ModelConfig()
    optimizer, train = base.optimizer, base.train
    assert (optimizer.name, optimizer.beta1, optimizer.beta2, optimizer.epsilon) == ("adam", 0.9, 0.98, 1e-9)
    assert (train.steps, train.batch_tokens, train.label_smoothing, train.average) == (100_000, 25_000, 0.1, 5)
    assert (base.decode.beams, base.decode.alpha, base.decode.extra_length) == (4, 0.6, 50)


def test_text_is_read_as_the_settings_type():
    texts = {"optimizer.learning_rate": "1e-4", "train.steps": "1e3", "model.gated": "False", "optimizer.clip": "None"}
    config = load_config("tiny", texts | {"data.columns": "2", "model.remat": "none"})
    assert (config.optimizer.learning_rate, config.train.steps, config.model.gated) == (0.0001, 1000, False)
    assert (config.optimizer.clip, config.data.columns, config.model.remat) == (None, "2", "none")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optimizer.learning_rat": "1"}, r"no setting optimizer\.learning_rat; did you mean optimizer\.learning_rate"),
        ({"train.steps": "1.5"}, r"train\.steps must be a whole number from 1 or none, not '1\.5'"),
        ({"model.dropout": "nan"}, r"model\.dropout must be a number from 0 to below 1"),
        ({"model.positions": "alibi"}, "one of sinusoidal, learned, rope, relative"),
        ({"model.max_length": "2"}, "max_length must be a whole number from 4"),
        ({"model.start_token": "37000"}, "start_token must be"),
        ({"model.relative_max_distance": "16"}, "relative_buckets must be"),
        ({"model.heads": "7"}, "7 heads do not divide a width of 512"),
        ({"train.steps": "1e10"}, r"train\.steps must be at most 2,147,483,647"),
        ({"model.window": 2**31}, r"model\.window must be at most"),
        ({"train.epochs": "1e308"}, r"train\.epochs must lie between"),
        ({"optimizer.learning_rate": 10**400}, r"optimizer\.learning_rate must lie between"),
        ({"optimizer.epsilon": "1e-60"}, r"optimizer\.epsilon must lie between"),
        ({"decode.alpha": "1000"}, r"decode\.alpha must be a number from 0 to 10"),
        ({"decode.lookahead": 2**31 - 1}, r"decode\.lookahead must be a whole number from 0 to 1,000,000"),
        ({"model.encoder_layers": "1e9"}, r"model\.encoder_layers must be at most 4,096"),
        ({"train.batch_tokens": "2e9"}, r"train\.batch_tokens must be at most"),
        ({"data.encoding": "base64"}, r"data\.encoding must be one of Python's text encodings"),
        ({"train.init_from": "x", "model.width": "64"}, r"model\.width cannot be set"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("base", overrides)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("config.optimizer.learning_rat = 1", "no setting optimizer.learning_rat"),
        ("config.modle.width = 1", "line 4: .*modle"),
        ("assert 0", "line 4: AssertionError"),
    ],
)
def test_a_typo_in_a_file_is_named(tmp_path, line, message):
    head = "from transformer_jax.config import recipe\ndef get_config():\n config = recipe('tiny')"
    (tmp_path / "mine.py").write_text(f"{head}\n {line}\n return config")
    with pytest.raises(InputError, match=rf"mine\.py.*{message}"):
        load_config(str(tmp_path / "mine.py"))


def test_a_recipes_corpus_and_steps_give_way_to_the_users():
    config = load_config("base", {"data.train": "a,b", "train.epochs": "2"})
    assert (config.data.val, config.data.columns, config.train.steps) == ("", "", None)
    assert load_config("base", {"data.train": "tfds:wmt14_translate/de-en:train[:1%]"}).data.columns == "en,de"


def test_a_files_epochs_are_not_silenced_by_its_recipes_steps(tmp_path):
    assert load_config(str(config_file(tmp_path, "demo", "config.train.epochs = 3"))).train.steps is None


def test_numbers_become_the_plain_type_that_the_setting_declares():
    config = load_config("base", {"optimizer.learning_rate": "1e30", "train.steps": np.int64(3), "data.val": "0.02"})
    values = config.optimizer.learning_rate, config.train.steps, config.data.val
    assert values == (1e30, 3, 0.02) and list(map(type, values)) == [float, int, float]


def test_a_files_corpus_is_not_validated_on_its_recipes(tmp_path):
    assert load_config(str(config_file(tmp_path, "demo", "config.data.train = 'a,b'"))).data.val == ""
    mine = str(config_file(tmp_path, "demo", "config.data.update(train='a,b', val=0.1)"))
    assert load_config(mine).data.val == load_config(mine, {"data.train": "c,d"}).data.val == 0.1


def test_a_config_dict_counts_as_the_file_that_returns_it(tmp_path):
    path = config_file(tmp_path, "demo", "config.train.epochs = 3", "config.model.width = config.model.width")
    config = recipe("demo")
    config.train.epochs = 3
    config.model.width = config.model.width
    before = config.to_dict()
    draft = read_draft(config, {"train.seed": "5"})
    assert draft == read_draft(path, {"train.seed": "5"})
    assert draft.from_file == {
        "train.epochs": 3,
        "train.steps": None,
        "train.min_steps": 0,
        "model.width": config.model.width,
    }
    assert draft.recipe == "demo" and config.to_dict() == before and config.train.assigned == {"epochs"}


def test_all_of_a_plain_dict_is_chosen():
    draft = read_draft({"model": {"width": 512, "heads": 4}, "train.steps": 7})
    assert draft.chosen == {"model.width": 512, "model.heads": 4, "train.steps": 7}
    assert draft.config().model == ModelConfig(heads=4)
    assert read_draft({"model": ModelConfig(heads=4)}).chosen == {"model.heads": 4}


def test_a_typo_in_a_config_dict_is_named():
    config = recipe("tiny")
    config.model.widht = 64
    for given in (config, {"model": {"widht": 64}}):
        with pytest.raises(InputError, match=r"^there is no setting model\.widht; did you mean model\.width\?"):
            load_config(given)
    with pytest.raises(InputError, match="or a ConfigDict, not ModelConfig"):
        load_config(ModelConfig())
