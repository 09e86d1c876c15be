import contextlib

from jaxprefix.training.display import Display


def test_a_sample_is_shown_as_text_in_any_script(capsys):
    persian = "\u0645\u06cc\u200c\u0631\u0648\u0645"
    with contextlib.closing(Display(0, 1, 1)) as display:
        row = {"prompt": f"[red]{{x}} :smile: {persian}", "completion": "[/b]\x1b[2J\r", "reward": 1, "advantage": 0}
        display.samples([row, row | {"completion": "z" * 300}])
    shown = capsys.readouterr().err
    assert row["prompt"] in shown
    assert r"[/b]\x1b[2J\r" in shown
    assert shown.count("z") == 300
