"""The step of static shape, and its replay as a graph: CUDA's own if there is a GPU, and otherwise a tape."""

import pytest
import torch

import sffda
from sffda.config.methods import METHODS
from sffda.fast import cuda
from sffda.training import trainer
from sffda.training.replay import WARM_UP_STEPS
from sffda.training.step import Step
from tests.helpers import same_weights
from tests.shapes import SHAPES
from tests.tape import Tape, TapedGraph

ON_GPU = torch.cuda.is_available()
# AdamW would magnify rounding where a gradient is all but zero.
GENTLE = {"epochs": 2, "head_epochs": 2, "batch_size": 8, "optimizer": "sgd", "learning_rate": 1e-3}
CLOSE = {"atol": 1e-3, "rtol": 1e-2} if ON_GPU else {"atol": 1e-4, "rtol": 1e-3}


@pytest.fixture
def train(dataset, few_patches):
    def train(backbone, method=None, resume=None, **arguments):
        model = sffda.SffdaForImageClassification.from_backbone(backbone, SHAPES)
        args = sffda.TrainingArguments(**GENTLE | {"static_shapes": True} | arguments)
        losses = sffda.Trainer(model, method or sffda.DSSG(), args, train_dataset=dataset, resume=resume).train()
        return losses, model.cpu().state_dict()

    return train


@pytest.fixture
def replays(monkeypatch):
    """The graphs that have been replayed."""
    if not ON_GPU:
        monkeypatch.setattr(cuda, "has_graphs", lambda device: True)
        monkeypatch.setattr(cuda, "on_side_stream", lambda function: function())
        monkeypatch.setattr(cuda, "Graph", TapedGraph)
    replayed = []
    replay = cuda.Graph.replay
    monkeypatch.setattr(cuda.Graph, "replay", lambda graph: replayed.append(graph) or replay(graph))
    return replayed


@pytest.mark.parametrize("weights", ["full", "lora", "tail"])
def test_every_step_has_the_same_operations_and_reads_nothing(backbone, train, monkeypatch, weights):
    signatures = {}
    take = Step.__call__

    def taped(step, batches):
        with Tape() as tape:
            record = take(step, batches)
        signatures.setdefault(type(step.method).__name__, []).append(tape.signature())
        return record

    monkeypatch.setattr(Step, "__call__", taped)
    monkeypatch.setattr(cuda, "has_graphs", lambda device: False)
    train(backbone, train=weights, optimizer=None, gradient_limit=3)
    assert signatures.keys() == {"DSSG", "StudentAlone"}
    for _, second, *later in signatures.values():  # The first step also makes the optimisers' state.
        assert len(later) == 8 and all(each == second for each in later)


@pytest.mark.parametrize("weights", ["full", "lora", "tail"])
def test_replayed_static_steps_equal_eager_ones_of_variable_shape(backbone, train, replays, caplog, weights):
    expected = train(backbone, train=weights, static_shapes=False)
    assert not replays
    torch.testing.assert_close(train(backbone, train=weights), expected, **CLOSE)
    assert len(replays) == 2 * (10 - WARM_UP_STEPS) and "CUDA graph" not in caplog.text  # the towers, and the head


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("dssg", "dpc")])
def test_each_variant_is_replayed_with_accumulation(clip, train, replays, name):
    options = {"gradient_accumulation_steps": 2, "batch_size": 4, "head_epochs": 0}
    expected, found = (train(clip, METHODS[name].build(), static_shapes=each, **options) for each in (False, True))
    torch.testing.assert_close(found, expected, **CLOSE)
    assert len(replays) == 10 - WARM_UP_STEPS


def test_a_replayed_run_continues_where_it_stopped(clip, train, replays, monkeypatch, tmp_path):
    options = {"optimizer": "adamw", "epochs": 3, "head_epochs": 0, "deterministic": True}
    expected = train(clip, **options)
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_SAVES", 0)
    with monkeypatch.context() as patch:
        patch.setattr(sffda.DSSG, "before_step", lambda self, step, _: 1 / (step - 7))
        with pytest.raises(ZeroDivisionError):
            train(clip, resume=tmp_path / "state.pt", **options)
    replays.clear()
    torch.testing.assert_close(train(clip, resume=tmp_path / "state.pt", **options), expected, atol=0, rtol=0)
    assert len(replays) == 8 - WARM_UP_STEPS


class Reading(sffda.DSSG):
    is_replayable = True

    def forward(self, batch):
        self.first = int(batch.rows[0])
        return super().forward(batch)


class Counting(sffda.DSSG):
    is_replayable = True
    calls = 0

    def objective(self, terms, progress):
        self.calls += 1
        return super().objective(terms, progress) * (2 if self.calls == WARM_UP_STEPS + 2 else 1)


@pytest.mark.parametrize(("method", "cause"), [(Reading, ""), (Counting, "differs from an eager step")])
def test_a_graph_that_fails_or_differs_is_dropped_and_that_is_said_once(clip, train, replays, caplog, method, cause):
    found = train(clip, method(), head_epochs=0)
    (warning,) = [message for message in caplog.messages if "without a CUDA graph" in message]
    assert cause in warning and len(replays) <= 1
    torch.testing.assert_close(found, train(clip, head_epochs=0, static_shapes=False), **CLOSE)


def test_a_subclass_is_not_replayed_unless_it_says_so(clip, train, replays):
    class Mine(sffda.DSSG):
        def objective(self, terms, progress):
            seen.append(progress)
            return super().objective(terms, progress)

    seen = []
    train(clip, Mine(), head_epochs=0)
    assert not replays and seen == [step / 10 for step in range(10)]


def test_deterministic_runs_are_equal_and_leave_torch_as_it_was(clip, photos, captions, monkeypatch):
    modes = set()
    monkeypatch.setattr(sffda.DSSG, "before_step", lambda *_: modes.add(torch.are_deterministic_algorithms_enabled()))
    options = {"model": clip, "captions": captions, "method": "dssg", "train": "full", "epochs": 2, "batch_size": 8}
    first, second = (sffda.adapt(photos, deterministic=True, **options).model for _ in range(2))
    assert same_weights(first, second)
    assert modes == {True} and not torch.are_deterministic_algorithms_enabled()


@pytest.mark.skipif(not ON_GPU, reason="It compiles with Triton.")
def test_compiled_blocks_in_16_bits_are_replayed(backbone, train, replays, caplog):
    expected, found = (train(backbone, train="full", precision="bf16", compile=each)[0] for each in (False, True))
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.1)
    assert replays and "CUDA graph" not in caplog.text


@pytest.mark.skipif(not ON_GPU, reason="It compares a GPU with the CPU.")
@pytest.mark.parametrize("options", [{}, {"unknown": True}, {"labels": {"circle/000.png": "circle"}}])
def test_the_default_gives_the_answers_of_the_cpu(backbone, photos, options):
    runs = [sffda.adapt(photos, model=backbone, device=device, **options) for device in ("cpu", "cuda")]
    assert [result.run["decided"]["device"] for result in runs] == ["cpu", "cuda"]
    assert (
        sum(ours["label"] != theirs["label"] for ours, theirs in zip(*(each.predictions for each in runs), strict=True))
        <= 1
    )
