"""For a family without a template, the lines in the refusal export a model that autoshard reads."""

import textwrap

import pytest
import transformers

from autoshard_cli.errors import InputError
from autoshard_cli.readers.model import read_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize(
    ("family", "architecture", "sizes"),
    [
        ("t5", "T5ForConditionalGeneration", {"num_layers": 1}),
        ("distilbert", "DistilBertForMaskedLM", {"n_layers": 1}),
        ("phi3", "Phi3ForCausalLM", {"num_hidden_layers": 1}),
    ],
)
def test_the_advice_works(family, architecture, sizes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers.AutoConfig.for_model(family, architectures=[architecture], **sizes).save_pretrained("folder")
    with pytest.raises(InputError) as refusal:
        read_model("folder", {}, None)
    made = {}
    exec(textwrap.dedent(refusal.value.problems[0].fix.partition("\n")[2]), made)
    graph = read_model("model.pt2", {}, None)
    assert type(made["model"]).__name__ == architecture
    assert graph.parameter_count == made["model"].num_parameters()
