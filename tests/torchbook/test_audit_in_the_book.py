"""`torchbook audit`: its door to `why`, generated scripts, and the frameworks people train in."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from support import ROOT, python, torchbook
from tools.training_scripts.scripts import BUGS, design, script
from torchbook.recipes.training.audit import audit


def test_a_script_that_crashes_gets_the_answer_of_why(tmp_path):
    crash = "raise IndexError('Target 3 is out of bounds.')"
    (tmp_path / "train.py").write_text(f"print('début')\n{crash}", "utf-8")
    done = torchbook("audit", "train.py", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "début\n")
    assert "Torchbook: target-out-of-range" in done.stderr and "Audit:" in done.stderr


def test_why_explains_a_finding_by_its_id():
    (answer,) = json.loads(torchbook("why", "weights-replaced", "--json").stdout)
    assert (answer["evidence"], answer["topic"]) == ("audited", "audit")
    assert answer["broken"] != answer["fixed"]


def test_each_bug_changes_its_script_and_has_a_line_to_blame():
    for bug, fits in BUGS.items():
        for chosen in filter(fits, map(design, range(40))):
            broken, culprits = script(chosen, bug)
            assert broken != script(chosen)[0] and culprits, (bug, chosen)
            compile(broken, "train.py", "exec")


def test_generated_scripts_are_judged_rightly():
    done = python("-m", "tools.training_scripts", 0, 6, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    right = {"found": True, "other findings": [], "alarms": [], "unchanged": True, "fault": False}
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(results) == 6 and [one for one in results if one | right != one] == []


def loader():
    x = torch.randn(96, 8)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8, shuffle=True)


def with_lightning(has_bug, folder):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 3))

        def training_step(self, batch):
            scores = self.net(batch[0])
            return F.cross_entropy(scores.softmax(1) if has_bug else scores, batch[1])

        def validation_step(self, batch):
            self.log("loss", F.cross_entropy(self.net(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        default_root_dir=folder,
        logger=False,
    )
    trainer.fit(task := Task(), loader(), loader())
    return task


def with_accelerate(has_bug, folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = nn.Linear(8, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 4, 1))
    model, optimizer, batches, warm_up = accelerator.prepare(model, optimizer, loader(), warm_up)
    for x, y in batches:
        with accelerator.accumulate(model):
            accelerator.backward(F.cross_entropy(model(x), y))
            if accelerator.sync_gradients or has_bug:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            warm_up.step()
            optimizer.zero_grad()
    return model


def with_the_trainer(has_bug, folder):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    ends = {"bos_token_id": 1, "eos_token_id": 1}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=1, **ends))
    texts = torch.randint(2, 30, (48, 13))
    data = [{"input_ids": one[:-1], "labels": one[1:] if has_bug else one[:-1]} for one in texts]
    settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    arguments = TrainingArguments(
        str(folder), num_train_epochs=1, use_cpu=True, report_to="none", **settings
    )
    Trainer(model, arguments, train_dataset=data).train()
    return model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("train", "id"),
    [
        (with_lightning, "probabilities-as-logits"),
        (with_accelerate, "clip-each-micro-batch"),
        (with_the_trainer, "labels-shifted-wrongly"),
    ],
)
def test_a_framework_is_left_alone_and_a_bug_in_it_is_found(train, id, tmp_path):
    def weights(has_bug):
        torch.manual_seed(0)
        return [one.tolist() for one in train(has_bug, tmp_path).parameters()]

    plain = weights(False)
    with audit(quiet=True) as healthy:
        assert weights(False) == plain
    with audit(quiet=True) as broken:
        weights(True)
    assert healthy.findings == [] and "A fault" not in f"{healthy}{broken}"
    assert {id, "gradients-never-cleared", "clip-without-effect"} <= set(healthy.checked)
    assert [(one.id, one.file) for one in broken.findings] == [(id, __file__)]
