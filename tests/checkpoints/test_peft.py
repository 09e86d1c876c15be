import json

import pytest

from jaxprefix.checkpoints.peft import base_source, read_lora
from jaxprefix.errors import UnsupportedError


@pytest.mark.parametrize(("option", "value"), [("use_dora", True), ("monteclora_config", {"num_samples": 8})])
def test_an_option_that_would_give_another_model_is_refused_by_name(option, value, tmp_path):
    config = {"peft_type": "LORA", "target_modules": ["q_proj"], option: value}
    (file := tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=option):
        read_lora(file)


def test_an_adapters_base_is_fetched_at_the_revision_that_it_names(tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "lab/m", "revision": "v1.0"}))
    assert base_source(tmp_path / "adapter_config.json") == "lab/m@v1.0"
