import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxmem
from benchmarks.meter import true_peak
from fxmem.rewrite.techniques.chunked_loss.technique import ChunkedLoss
from tests.training.loops import batch, mlp

lightning = pytest.importorskip("lightning")
torchmetrics = pytest.importorskip("torchmetrics")

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
AGGRESSIVE = fxmem.Config(mode="aggressive")


class OnlySteps(lightning.LightningModule):
    def __init__(self, classes=16):
        super().__init__()
        self.body, self.head = nn.Sequential(*mlp(), nn.Dropout(0.1)), nn.Linear(16, classes)
        self.losses = []

    def logits(self, inputs):
        return self.head(self.body(inputs))

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.logits(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        self.losses.append((self.global_step, batch_idx))
        return {"loss": loss}

    def validation_step(self, batch):
        self.log("validation", F.cross_entropy(self.logits(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "interval": "step"}]


class WithForward(OnlySteps):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=16)

    def forward(self, inputs):
        return self.head(self.body(inputs).sin().sin().sin())

    def training_step(self, batch):
        logits = self(batch[0])
        self.log("accuracy", self.accuracy(logits, batch[1]), on_epoch=True)
        self.logger.log_metrics({"seen": 1})
        return F.cross_entropy(logits, batch[1])


class Manual(OnlySteps):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(F.cross_entropy(self.logits(batch[0]), batch[1]))
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.1, momentum=0.9) for part in (self.body, self.head)]


def fit(model, folder, count=4, **settings):
    torch.manual_seed(1)
    data = torch.utils.data.DataLoader([batch(512) for _ in range(count)], batch_size=None)
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    logger = lightning.pytorch.loggers.CSVLogger(folder)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=logger, **quiet, **settings)
    trainer.fit(model, data, data)
    return trainer


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: OnlySteps(400), {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}),
        (WithForward, {"precision": "bf16-mixed"}),
        (Manual, {}),
    ],
    ids=["no forward", "forward and metrics", "manual optimization"],
)
@pytest.mark.slow(after=1)
def test_a_wrapped_module_trains_and_logs_alike(make, settings, tmp_path):
    plain = make()
    model = fxmem.wrap(copy.deepcopy(plain), AGGRESSIVE)
    expected, trainer = (fit(subject, tmp_path, **settings) for subject in (plain, model))
    handle = fxmem.handle_of(model)
    assert handle.plan.regions and not any("assumed AdamW" in text for text in handle.warnings)
    assert bool(ChunkedLoss.of(handle.plan.recipe)) == (type(model) is not WithForward)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(trainer.callback_metrics, expected.callback_metrics)
    rows = [len(open(each.logger.experiment.metrics_file_path).readlines()) for each in (trainer, expected)]  # noqa: SIM115
    assert (model.losses, trainer.global_step, rows[0]) == (plain.losses, expected.global_step, rows[1])
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert b"fxmem" not in (tmp_path / "last.ckpt").read_bytes()
    assert vars(fxmem.detach(model)).keys() == vars(plain).keys()


def test_the_true_peak_is_the_planned_one_with_no_forward(tmp_path):
    models = []

    def peak(prepare):
        def build():
            models.append(prepare(OnlySteps(400)))
            return run

        def run():
            fit(models[-1], tmp_path, 1, limit_val_batches=0)
            models[-1].trainer = None  # or its data is counted in the next run

        return true_peak(build)

    eager, wrapped = (
        peak(lambda model: model),
        peak(lambda model: fxmem.wrap(model, budget="94%")),
    )
    plan = fxmem.handle_of(models[-1]).plan
    assert (eager, wrapped) == pytest.approx((plan.baseline_peak_bytes, plan.peak_bytes), rel=0.03)
    assert wrapped <= plan.budget_bytes < eager and wrapped < 0.95 * eager


class WithData(OnlySteps):
    def train_dataloader(self):
        rows = [[1.0] * length for length in (9, 400, 30, 5)]  # no tensors, which the CPU's meter would count
        return torch.utils.data.DataLoader(rows, batch_size=2, collate_fn=self.padded)

    def padded(self, rows):
        return batch(len(rows) * max(map(len, rows)))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(
            optimizer, self.trainer.estimated_stepping_batches
        )
        return {"optimizer": optimizer, "lr_scheduler": schedule}


class ManualWithData(Manual, WithData):
    pass


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (WithData, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1, "precision": "bf16-mixed"}),
        (ManualWithData, {}),
    ],
)
def test_a_module_is_analysed_on_the_longest_batch_of_its_own_data(kind, settings):
    def trainer():
        quiet = ("enable_progress_bar", "enable_model_summary", "enable_checkpointing", "logger")
        return lightning.Trainer(max_epochs=2, accelerator="cpu", **dict.fromkeys(quiet, False), **settings)

    def build():
        model = kind()
        return lambda: trainer().fit(model)

    model = kind()
    model.trainer = trainer()
    names, generator = set(vars(model)), torch.get_rng_state()
    report = fxmem.analyze(model, device="cpu")
    assert (set(vars(model)), model.losses) == (names, []) and torch.equal(generator, torch.get_rng_state())
    assert report.peak_bytes == pytest.approx(true_peak(build), rel=0.03)
    model.trainer.fit(model)
    assert fxmem.analyze(model, device="cpu").peak_bytes == pytest.approx(report.peak_bytes, rel=0.01)


def test_a_module_with_no_trainer_is_planned_and_fitted_for_a_loader():
    model, rows = OnlySteps(), torch.utils.data.TensorDataset(*batch(600))
    loader = torch.utils.data.DataLoader(rows, batch_size=512)
    report = fxmem.analyze(model, loader, device="cpu")
    assert "no Trainer" in report.warnings[0]
    assert report.peak_bytes == fxmem.analyze(model, batch(512), device="cpu").peak_bytes
    plan = fxmem.plan(model, loader, budget="80%", device="cpu")
    smaller = fxmem.transform(model, plan=plan)
    assert plan.regions and fxmem.measure(smaller, loader, device="cpu").peak_bytes <= plan.budget_bytes
    found = fxmem.fit(model, loader, budget=report.peak_bytes + 100, device="cpu")
    assert found.batch_size == 512
    with pytest.raises(fxmem.InputError, match="no train_dataloader"):
        fxmem.analyze(model)
    assert fxmem.analyze(Manual(), loader).breakdown["optimizer"] > 0 and model._trainer is None


@pytest.mark.parametrize("parallel", [fxmem.FSDP1(4, use_orig_params=True), fxmem.ZeRO(4, 3)], ids=["1", "3"])
def test_an_engine_gathers_the_roots_weights_for_training_step(parallel):
    module = OnlySteps()
    report = fxmem.analyze(module, batch(), device="H100", autocast="bf16", parallel=parallel)
    assert report.peak_bytes > report.between_steps_bytes and "forward" not in vars(module)
