"""A checkpoint is small and plain, and behaves as transformers' own do."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

import sffda
from tests.helpers import GENTLE, MASKS, load, pixels, run, same_weights


@pytest.mark.parametrize("method", ["auto", "dpc"])
def test_without_captions_it_has_no_text_tower_and_little_code(backbone, source, photos, tmp_path, method):
    options = {"method": "dpc", "source_model": source, **GENTLE, **MASKS} if method == "dpc" else {}
    sffda.adapt(photos, model=backbone, output=tmp_path, **options)
    assert not [name for name in load_file(tmp_path / "model.safetensors") if "text" in name]
    code = "".join(file.read_text("utf-8") for file in tmp_path.glob("*.py"))
    assert 100 < code.count("\n") < 500 and "torch.ops" not in code


def test_what_needs_the_text_tower_loads_the_backbone_again(backbone, new_model, photos, dataset, tmp_path):
    shutil.copytree(backbone, tmp_path / "backbone")
    sffda.adapt(photos, model=tmp_path / "backbone", method="zero-shot", output=tmp_path / "out")
    loaded, fresh = load(tmp_path / "out"), new_model()
    for model in (loaded, fresh):
        sffda.Trainer(model, sffda.DSSG(), train_dataset=dataset).train()
    torch.testing.assert_close(loaded.state_dict(), fresh.state_dict(), atol=1e-3, rtol=1e-3)
    loaded.save_pretrained(tmp_path / "trained")
    assert same_weights(load(tmp_path / "trained"), loaded)

    shutil.rmtree(tmp_path / "backbone")
    assert len(sffda.predict(tmp_path / "out", photos)) == 40
    with pytest.raises(sffda.UserError, match="has no text tower"):
        sffda.export(tmp_path / "out", format="stock", output=tmp_path / "stock")


def test_forward_honours_labels_and_the_output_flags(new_model):
    model, labels = new_model(), torch.tensor([0, 3, 1])
    model.set_attn_implementation("eager")
    output = model(pixels(), labels=labels, output_hidden_states=True, output_attentions=True)
    torch.testing.assert_close(output.loss, F.cross_entropy(model(pixels()).logits, labels), atol=1e-4, rtol=1e-4)
    assert (len(output.hidden_states), len(output.attentions)) == (4, 3)
    assert [each.shape for each in model(pixels(), labels=labels, return_dict=False)] == [(), (3, 4)]


FINE_TUNE = """
import sys, torch, transformers
if sys.argv[2] == "remote":
    sys.modules["sffda"] = None
else:
    import sffda.classifiers
load = lambda path: transformers.AutoModelForImageClassification.from_pretrained(path, trust_remote_code=True)
model, torch_seed = load(sys.argv[1]), torch.manual_seed(0)
pixels, labels = torch.randn(8, 3, 32, 32), torch.arange(8) % 4
rows = [{"pixel_values": image, "labels": label} for image, label in zip(pixels, labels)]
options = {"max_steps": 40, "learning_rate": 3e-3, "report_to": [], "use_cpu": True, "gradient_checkpointing": True}
trainer = transformers.Trainer(model, transformers.TrainingArguments("tuned", **options), train_dataset=rows)
trainer.train()
trainer.save_model()
print([load(path)(pixels, labels=labels).loss.item() for path in (sys.argv[1], "tuned")])
"""


@pytest.mark.parametrize("code", ["remote", "installed"])
def test_the_stock_trainer_fine_tunes_it(clip, photos, tmp_path, code):
    sffda.adapt(photos, model=clip, output=tmp_path / "out")
    done = run("-c", FINE_TUNE, "out", code, cwd=tmp_path, ACCELERATE_MIXED_PRECISION=None)
    before, after = eval(done.stdout.splitlines()[-1])
    assert after < before / 2
    assert (
        transformers.AutoConfig.from_pretrained(tmp_path / "tuned").id2label == load(tmp_path / "out").config.id2label
    )
