"""Designs that look like a bug and are none, and bugs in their less usual forms."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, Subset, TensorDataset

from torchbook.recipes.training.audit import audit

DESIGNS = {}


def gives(*ids):
    return lambda design: DESIGNS.setdefault(design.__name__, (design, list(ids)))


def net(*last):
    return nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3), *last
    )


def samples(count=96):
    x = torch.randn(count, 8)
    return TensorDataset(x, x[:, :3].argmax(1))


def batches(data=None):
    return DataLoader(data or samples(), 16, shuffle=True)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def fit(model, loader=None, optimizer=None, loss=F.cross_entropy):
    optimizer = optimizer or SGD(model.parameters(), 0.1)
    for x, y in loader or batches():
        update(optimizer, loss(model(x), y))
    return model


@torch.no_grad()
def score(model, loader):
    return sum((model(x).argmax(1) == y).sum() for x, y in loader)


@gives()
def a_gan_that_shows_its_samples_in_train_mode():
    maker, critic = nn.Sequential(net(), nn.Linear(3, 8)), net()
    making, judging = Adam(maker.parameters()), Adam(critic.parameters())
    for real, _ in batches():
        fake = maker(torch.randn(16, 8))
        update(judging, critic(fake.detach()).mean() - critic(real).mean())
        update(making, critic(real).detach().mean() - critic(fake).mean())
    with torch.no_grad():
        maker(torch.randn(4, 8)).sub(0.5)


@gives()
def a_teacher_that_is_not_frozen():
    teacher, student = fit(net()).eval(), net()
    optimizer = SGD(student.parameters(), 0.1)
    for x, _ in batches():
        update(
            optimizer, F.kl_div(student(x).log_softmax(1), teacher(x).softmax(1), reduction="sum")
        )


@gives()
def a_probe_on_a_frozen_trunk_in_eval_mode():
    model, val_loader = fit(net()).requires_grad_(False), batches()
    model[3] = nn.Linear(16, 3)
    optimizer = SGD(model[3].parameters(), 0.1)
    for _ in range(3):
        score(fit(model, optimizer=optimizer).eval(), val_loader)


@gives()
def a_probe_on_random_features():
    model = net()
    fit(model, optimizer=SGD(model[3].parameters(), 0.1))


@gives()
def word_vectors_that_are_copied_in():
    model = nn.Sequential()
    model.vectors, model.hidden, model.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
    model.vectors.weight.data.copy_(torch.eye(8))
    fit(model, optimizer=SGD([*model.hidden.parameters(), *model.head.parameters()], 0.1))


@gives()
def adversarial_training():
    model = net()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        F.cross_entropy(model(x.requires_grad_()), y).backward()
        update(optimizer, F.cross_entropy(model((x + 0.1 * x.grad.sign()).detach()), y))


@gives()
def a_line_search():
    model, (x, y) = nn.Linear(8, 3), samples().tensors
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5)

    def closure():
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        return loss

    for _ in range(5):
        optimizer.step(closure)


@gives()
def monte_carlo_dropout():
    model, (x_val, y_val) = fit(net()), samples().tensors
    with torch.no_grad():
        F.cross_entropy(torch.stack([model(x_val) for _ in range(5)]).mean(0), y_val)


@gives()
def statistics_estimated_again():
    torch.optim.swa_utils.update_bn(batches(), fit(net()))


@gives()
def cross_validation_that_resets_one_model():
    data, model = samples(), nn.Linear(8, 3)
    optimizer = SGD(model.parameters(), 0.1)
    for fold in range(3):
        model.weight.data.normal_()
        fit(model, batches(Subset(data, [i for i in range(96) if i % 3 != fold])), optimizer)
        val_loader = batches(Subset(data, range(fold, 96, 3)))
        score(model, val_loader)


@gives()
def a_part_of_the_training_set_scored_on_purpose():
    train_set = samples()
    eval_loader = batches(Subset(train_set, range(32)))
    score(fit(net(), batches(train_set)).eval(), eval_loader)


@gives()
def discrete_samples_that_repeat_by_chance():
    x = torch.randint(2, (400, 8)).float()
    val_loader = batches(TensorDataset(x[300:], x[300:, 0].long()))
    score(fit(nn.Linear(8, 3), batches(TensorDataset(x[:300], x[:300, 0].long()))), val_loader)


@gives()
def a_pairwise_ranking_loss():
    def ranking(scores, y):
        return ((1 - (scores - scores[:, 0])).relu() * (y[:, None] > y)).mean()

    fit(nn.Linear(8, 1), loss=ranking)


@gives()
def a_baseline_and_a_straight_through_value():
    def policy(scores, y):
        soft = scores.softmax(1).max(1).values.mean()
        hard = (scores.argmax(1) == y).float().mean()
        reward = (y - scores[:, 0].detach()) * scores.log_softmax(1)[:, 1]
        return soft - soft.detach() + hard - reward.mean()

    fit(net(), loss=policy)


@gives()
def log_probabilities_from_half_precision():
    fit(net(), loss=lambda scores, y: F.nll_loss(scores.bfloat16().log_softmax(1).float(), y))


@gives()
def a_warm_up_for_each_batch_beside_a_decay_for_each_epoch():
    model, loader = net(), batches()
    optimizer = SGD(model.parameters(), 0.1)
    warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4)
    decay = lr_scheduler.ExponentialLR(optimizer, 0.05)
    for _ in range(6):
        for x, y in loader:
            update(optimizer, F.cross_entropy(model(x), y))
            warm_up.step()
        decay.step()


@gives()
def a_backbone_without_its_head_and_a_second_try():
    saved = {f"module.{key}": value for key, value in net()[:2].state_dict().items()}
    if (model := net()).load_state_dict(saved, strict=False).unexpected_keys:
        model.load_state_dict({key[7:]: value for key, value in saved.items()}, strict=False)


@gives()
def a_scripted_model_and_one_that_overrides_parameters():
    class Listed(nn.Linear):
        def parameters(self):
            return [self.weight, self.bias]

    with pytest.warns((DeprecationWarning, FutureWarning)):
        fit(torch.jit.script(nn.Linear(8, 3)))
    fit(Listed(8, 3))


@gives()
def several_random_views_of_each_test_sample():
    class Views(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + 0.1 * torch.randn(4, 8), y

    model, test_loader = fit(net()).eval(), batches(Views(*samples().tensors))
    with torch.no_grad():
        for x, y in test_loader:
            F.cross_entropy(model(x.flatten(0, 1)).view(16, 4, 3).mean(1), y)


@gives("gradients-never-cleared")
def gradients_averaged_by_hand_and_never_cleared():
    model = net()
    optimizer = SGD(model.parameters(), 0.1)
    for x, y in batches():
        F.cross_entropy(model(x), y).backward()
        for weight in model.parameters():
            weight.grad.data /= 2
        optimizer.step()


@gives("loss-term-without-graph")
def a_gradient_penalty_without_create_graph():
    critic = net()
    optimizer = SGD(critic.parameters(), 0.1)
    for x, _ in batches():
        (slope,) = torch.autograd.grad(critic(x.requires_grad_()).sum(), x)
        update(optimizer, critic(x).mean() + (slope.norm(dim=1) - 1).square().mean())


@gives("weights-not-optimized")
def groups_that_forget_the_norms_weight():
    model = net()
    chosen = [p for name, p in model.named_parameters() if p.ndim > 1 or name.endswith("bias")]
    fit(model, optimizer=SGD(chosen, 0.1))


@gives("weights-not-optimized")
def a_layer_left_out_of_a_run_that_restores_its_best_weights():
    model = net()
    fit(model, optimizer=SGD([*model[1].parameters(), *model[3].parameters()], 0.1))
    model.load_state_dict(copy.deepcopy(model.state_dict()))


@gives("evaluated-in-train-mode")
def the_flag_set_by_hand():
    model, val_loader = fit(net()), batches()
    model.training = False
    score(model, val_loader)


@gives("future-reaches-past")
def a_centred_convolution_in_a_model_that_returns_its_loss():
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.conv = nn.Embedding(9, 4), nn.Conv1d(4, 9, 3, padding=1)

        def forward(self, tokens, targets):
            return F.cross_entropy(self.conv(self.embed(tokens).mT), targets)

    optimizer = SGD((model := Writer()).parameters(), 0.1)
    for text in torch.randint(9, (6, 5, 13)):
        update(optimizer, model(text[:, :-1], text[:, 1:]))


@gives("gradients-never-cleared")
def updates_by_hand_that_never_clear():
    weight = torch.zeros(8, 3, requires_grad=True)
    for x, y in batches():
        F.cross_entropy(x @ weight, y).backward()
        weight.data -= 0.1 * weight.grad


@gives("weights-replaced")
def a_model_copied_after_its_optimiser():
    model = net()
    optimizer = SGD(model.parameters(), 0.1)
    fit(copy.deepcopy(model), optimizer=optimizer)


@gives("weights-not-optimized")
def layers_unfrozen_too_late():
    model, loader = fit(net()), batches()
    model[0].requires_grad_(False)
    optimizer = SGD([one for one in model.parameters() if one.requires_grad], 0.1)
    fit(model, loader, optimizer).requires_grad_(True)
    for _ in range(3):
        fit(model, loader, optimizer)


@gives("weights-not-optimized")
def a_decoder_left_out_while_the_loader_is_made_for_each_epoch():
    encoder, decoder = nn.Linear(8, 4), nn.Linear(4, 8)
    optimizer, kept = SGD(encoder.parameters(), 0.1), []
    for _ in range(3):
        kept.append(samples())
        for x, _ in batches(kept[-1]):
            update(optimizer, F.mse_loss(decoder(encoder(x)), x))


@gives("layers-not-registered")
def a_layer_made_in_forward():
    class Forgetful(nn.Linear):
        def forward(self, x):
            return nn.Linear(8, 3)(super().forward(x))

    fit(Forgetful(8, 8))


@gives("clip-without-effect")
def a_clip_of_a_generator_that_is_used_up():
    model = net()
    optimizer, weights = SGD(model.parameters(), 0.1), model.parameters()
    with pytest.warns(UserWarning, match="empty generator"):
        for x, y in batches():
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            nn.utils.clip_grad_norm_(weights, 0.1)
            optimizer.step()


@gives("loss-term-without-graph")
def a_detached_bonus_that_is_subtracted():
    fit(net(), loss=lambda scores, y: F.cross_entropy(scores, y) - 0.1 * scores.std().detach())


@gives("softmax-wrong-axis")
def a_loss_by_hand_over_the_batch_axis():
    fit(net(), loss=lambda scores, y: -scores.softmax(0)[torch.arange(16), y].log().mean())


@gives("samples-reach-each-other")
def a_state_that_is_viewed_and_not_transposed():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(1, 5, batch_first=True, bidirectional=True)

        def forward(self, x):
            return self.rnn(x[..., None])[1].view(len(x), -1)

    fit(Reader())


@gives("labels-shifted-wrongly")
def unshifted_labels_with_time_first():
    class Writer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(9, 4), nn.GRU(4, 9)

        def forward(self, tokens):
            return self.rnn(self.embed(tokens))[0].flatten(0, 1)

    fit(Writer(), [(tokens, tokens.flatten()) for tokens in torch.randint(9, (6, 12, 5))])


@gives("data-sorted-by-class")
def sorted_data_after_a_first_look():
    x, y = samples().tensors
    loader = DataLoader(TensorDataset(x[y.argsort()], y.sort().values), 16)
    next(iter(loader))
    fit(net(), loader)


@gives("validation-overlaps-training")
def indices_that_overlap_under_augmentation():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + self.noise * torch.ones(8), y

    data = Noisy(*samples().tensors)
    data.noise = 0.1
    model = fit(nn.Linear(8, 3), batches(Subset(data, range(80))))
    data.noise = 0.0
    val_loader = batches(Subset(data, range(64, 96)))
    score(model, val_loader)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", DESIGNS)
def test_has_exactly_its_findings(name, seed):
    design, expected = DESIGNS[name]
    torch.manual_seed(seed)
    with audit(quiet=True) as report:
        design()
    assert [finding.id for finding in report.findings] == expected, report
    assert "A fault" not in str(report)
    assert report.checked and all(finding.file == __file__ for finding in report.findings)
