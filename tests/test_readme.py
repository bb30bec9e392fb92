import re

from helpers import ROOT


def test_the_snippet_trains_the_encoder_with_both_losses():
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(snippet, names)
    assert names["adat"] > 0 and names["rqdia"] > 0
    for parameter in (names["encoder"][0].weight, names["q_head"].weight, names["contrast"].W):
        assert parameter.grad.any() and parameter in names["optimizer"].state
