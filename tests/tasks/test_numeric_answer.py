"""Numbers as models and data sets write them."""

import random
from fractions import Fraction

import pytest

from jaxprefix.rollouts.answers import numeric_answer
from jaxprefix.rollouts.numbers import final_number


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (r"\boxed{12{,}400}", "12400"),
        (r"so \$12{,}400.", "12400"),
        (r"\boxed{12,\!400}", "12400"),
        (r"\boxed{12\,400}", "12400"),
        (r"\boxed{\$1{,}234.50}", "1234.5"),
        (r"\boxed{\frac{3}{4}}", "3/4"),
        (r"\boxed{-\dfrac34}", "-3/4"),
        (r"\boxed{ - \frac{3}{4} }", "-3/4"),
        (r"\boxed{3/4}", "3/4"),
        (r"\boxed{2\frac{1}{2}}", "5/2"),
        (r"\boxed{2^{10}}", "1024"),
        (r"\boxed{-2^2}", "-4"),
        (r"\boxed{3 \times 10^{-2}}", "0.03"),
        (r"\boxed{x = 5}", "5"),
        (r"\boxed{2{,}000 + 1 = 2{,}001}", "2001"),
        (r"\boxed{18 \text{ dollars}}", "18"),
        (r"\boxed{\textbf{18}}", "18"),
        (r"\boxed{25\,\mathrm{cm}^2}", "25"),
        (r"\boxed{60 km/h}", "60"),
        (r"\boxed{25\%}", "25"),
        (r"\boxed{90^\circ}", "90"),
        (r"\boxed{1} or rather \boxed{2}, in 3 steps", "2"),
        (r"I write it in \boxed{}: 7", "7"),
        (r"\boxed{12", "12"),
        (r"The area is 25 cm^2.", "25"),
        (r"So it is $\frac{1}{3}$.", "1/3"),
        ("#### Step 1\nAdd them: 30 + 12 = 42", "42"),
        ("#### 1. Add them\n30 + 12 = 42", "42"),
        ("#### Final answer:\n**42**, in 2 steps", "42"),
        ("#### 42.\nThat took 2 steps", "42"),
    ],
)
def test_the_final_number_is_read_whole(text, value):
    assert final_number(text) == Fraction(value)


@pytest.mark.parametrize(
    "text",
    [
        r"\boxed{5\sqrt{2}}",
        r"It is $5\sqrt{2}$.",
        r"It is $2 \pi$.",
        r"It is $\frac{x}{2}$.",
        r"2 steps give \boxed{\pi}",
        r"\boxed{5x}",
        r"\boxed{5!}",
        r"\boxed{3 + 4}",
        r"\boxed{3, 4}",
        r"\boxed{3 \text{ or } 4}",
        r"\boxed{x = 1, x = 2}",
        r"\boxed{\frac{1}{0}}",
        r"\boxed{9^{9^{9}}}",
        r"\boxed{2^{1000}}",
        r"\boxed{2^{0.5}}",
        "at 10:30",
    ],
)
def test_a_part_of_an_expression_is_never_taken_for_its_value(text):
    assert final_number(text) is None


def test_a_fraction_earns_its_own_value_in_every_spelling_and_no_other():
    generator = random.Random(0)
    spellings = [r"\frac{%d}{%d}", r"\dfrac{%d}{%d}", "%d/%d"]
    frames = ["%s", r"After 3 steps, $\boxed{%s}$ of 9.", "#### Step 2\nSo we get $%s$.", "1 + 1 = 2\n#### %s"]
    for _ in range(300):
        above = generator.randint(-999, 999)
        below = generator.randint(2, 999)
        completion = generator.choice(frames) % (generator.choice(spellings) % (above, below))
        same = generator.choice(spellings) % (2 * above, 2 * below)
        other = generator.choice(spellings) % (above + 1, below)
        assert numeric_answer([completion] * 3, [same, other, 1000 * below]) == [1, 0, 0], completion


@pytest.mark.parametrize("piece", ["9", "1,000", r"\boxed{", "#### ", "9^", r"\frac{1}{", " ", r"\text{", "a "])
def test_a_completion_that_repeats_itself_is_read_without_an_error(piece):
    assert numeric_answer([r"\boxed{7 " + piece * 5000 + "?"], ["8"]) == [0]
