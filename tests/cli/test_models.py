"""``relscene models``."""

import json


def test_models_command_lists_shipped_models(cli):
    models = {model["name"]: model for model in json.loads(cli("models", "--json").stdout)}
    assert "default" in models and "zebra" in models["easg"]["objects"]
    assert "Visual Genome" in cli("models", "easg").stdout
