import pytest
import torch

from moe_train_kernels.log_probs import linear_log_probs


def problem(dtype=torch.float32, tokens=300, classes=1043):
    torch.manual_seed(0)
    hidden, weight = torch.randn(tokens, 24).to(dtype), torch.randn(classes, 24).to(dtype)
    targets = torch.randint(classes, (tokens,))
    targets[::2] = (hidden.float() @ weight.float().T).argmax(1)[::2]
    return hidden, weight, targets


def naive(hidden, weight, targets, scale):
    logits = scale * hidden.double() @ weight.double().T
    distribution = torch.distributions.Categorical(logits=logits)
    is_top1 = logits.argmax(1) == targets
    return distribution.log_prob(targets), distribution.entropy(), logits.mean(1), is_top1


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("trains_weight", [False, True])
@pytest.mark.parametrize("used", [[0], [1], [0, 1]], ids=["log-probs", "entropy", "both"])
def test_the_scores_and_their_gradients_are_those_of_whole_logits(
    dtype, tolerance, trains_weight, used
):
    hidden, weight, targets = problem(dtype)
    learning = [hidden.requires_grad_(), *[weight.requires_grad_(trains_weight)] * trains_weight]
    upstream = torch.randn(2, len(hidden))
    results = []
    for score in linear_log_probs, naive:
        scores = score(hidden, weight, targets, 0.4)
        loss = sum((scores[n] * upstream[n]).sum() for n in used)
        results.append([*scores[:3], *torch.autograd.grad(loss, learning)])
    for ours, expected in zip(*results, strict=True):
        assert (ours - expected).norm() < tolerance * expected.norm()


def test_a_target_is_the_top_one_only_if_argmax_names_it():
    hidden, weight, targets = problem()
    weight[-500:] = weight[:500]  # which ties them
    targets[::4] = (hidden @ weight[:500].T).argmax(1)[::4] + len(weight) - 500
    hidden, weight = (4 * hidden).round(), (4 * weight).round()  # so that sums are exact
    expected = naive(hidden, weight, targets, 1.0)[3]
    assert 0 < expected.sum() < len(targets) / 4
    assert torch.equal(linear_log_probs(hidden, weight, targets, 1.0).is_top1, expected)


def test_a_target_outside_the_classes_is_refused():
    hidden, weight, targets = problem(tokens=2)
    with pytest.raises(IndexError, match="outside the 1043 classes"):
        linear_log_probs(hidden, weight, targets.fill_(-100), 1.0)
