import pydantic
import pytest

from jaxprefix import InputError
from jaxprefix.settings import Section, parse_override, read_yaml


class Keys(Section):
    steps: pydantic.PositiveInt | None = None
    text: str = ""


def load(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text, "utf-8")
    return Keys.parse(*read_yaml(tmp_path / "a.yaml"))


def test_an_exponent_is_a_whole_number_only_where_one_is_needed(tmp_path):
    assert load(tmp_path, "steps: 2.5e3\ntext: 1e3") == Keys(steps=2500, text="1e3")


@pytest.mark.parametrize("template", ["[INST] {{ q }} [/INST]", "[{{ q }}]", '"{{ q }}" means', "{{ q }}"])
def test_a_template_on_the_command_line_is_text(template):
    assert parse_override(f"text={template}") == {"text": template}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("steps: 1.25e1", "1: steps: .*fractional"),
        ("steps: None", "1: steps: .*write null"),
        ("text: {{ q }}", "1: .*single quotes"),
        ("text: Q: {{ q }}", "1: .*single quotes"),
        ("text: [Be brief]", "1: text: .*single quotes"),
        ('text: "C:\\Users\\me"', "1: .*single quotes"),
        ("text:\u00a0a\nsteps: 1", "2: .*no-break space"),
        ("steps: 1\ntext: \x1b[0m", r"2: YAML cannot hold the control code '\\x1b'"),
    ],
)
def test_a_mistake_comes_with_its_line_and_remedy(text, message, tmp_path):
    with pytest.raises(InputError, match=f"a.yaml:{message}"):
        load(tmp_path, text)
