"""What a run that learns from a reward shows, on the console and in a browser."""

import moe_train
from tests.support.browser import opened
from tests.support.prompts import grpo_settings, low_ids, mixed_signal, named, samples_of


def test_the_console_and_the_report_follow_the_rewards_and_the_samples(browser, capsys):
    rewards = f"objective={{reward: [{named(low_ids)}, {named(mixed_signal)}], kl: 0.1}}"
    run = moe_train.train(None, *grpo_settings(), rewards).dir
    output = capsys.readouterr().out
    assert "validation loss" not in output
    assert "mfu" not in output
    [line] = (x for x in output.splitlines() if x.startswith("[step] 4/4"))
    for label in ("reward", "length", "token entropy", "no signal", "ratios clipped", "mismatch"):
        assert f"  {label} " in line
    assert samples_of(run)[4][0]["extras"].keys() == {"low_ids", "mixed_signal"}

    page = opened(browser, moe_train.report(run), 360)
    titles = page.locator("figcaption b").all_inner_texts()
    assert titles[:6] == [
        "Reward",
        "Completion length",
        "Entropy of the samples",
        "What teaches nothing",
        "Mismatch with the sampler",
        "KL from the starting model",
    ]
    assert "mixed_signal" in page.locator("figure").first.inner_text()
    assert "validation loss" not in page.locator("body").inner_text()
