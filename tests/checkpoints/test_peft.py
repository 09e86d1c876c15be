import json

import pytest

from jaxprefix.checkpoints.peft import read_lora
from jaxprefix.errors import UnsupportedError


@pytest.mark.parametrize(("option", "value"), [("revision", "v1.0"), ("monteclora_config", {"num_samples": 8})])
def test_an_option_that_would_give_another_model_is_refused_by_name(option, value, tmp_path):
    config = {"peft_type": "LORA", "target_modules": ["q_proj"], option: value}
    (file := tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(UnsupportedError, match=option):
        read_lora(file)
