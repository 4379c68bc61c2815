import io
import signal
import sys

import pytest

import moe_train
from moe_train import UserError
from moe_train.cli import main
from moe_train.sampling.texts import complete
from tests.support.chats import SAYINGS


@pytest.fixture
def prompts(monkeypatch):
    """What the model is given, as text."""
    found = []

    def watched(model, tokenizer, rows, *args, **options):
        found.append(tokenizer.decode(rows[0].ids, skip_special_tokens=True))
        return complete(model, tokenizer, rows, *args, **options)

    monkeypatch.setattr("moe_train.inference.chat.complete", watched)
    return found


def test_an_answer_streams_in_whole_characters_and_joins_the_history(chat_run, prompts):
    pieces = []
    with moe_train.chat(chat_run, temperature=0, max_new_tokens=9) as chat:
        assert chat.ask("mood", pieces.append) == "é😀"
        assert pieces == ["é", "😀"]
        assert not chat.was_cut_off
        chat.ask("sky")
    assert prompts[1] == "User:\nmood\n\nAssistant:\né😀User:\nsky\n\nAssistant:\n"
    assert [turn["role"] for turn in chat.messages] == ["user", "assistant"] * 2


def test_the_oldest_exchanges_leave_a_full_context_and_the_system_prompt_stays(chat_run, prompts):
    with moe_train.chat(chat_run, system="Hi", max_new_tokens=2) as chat:
        for number in range(6):
            chat.ask(f"Q{number}")
        with pytest.raises(UserError, match="the model takes 96"):
            chat.ask("a" * 96)
    assert prompts[-1].startswith("System:\nHi\n\nUser:\nQ")
    assert "Q0" not in prompts[-1]
    assert "Q4" in prompts[-1]
    assert len(chat.messages) == 1 + 2 * 6


def test_piped_lines_are_turns_and_an_answer_cannot_drive_the_terminal(
    chat_run, prompts, monkeypatch, capsys
):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"clear\r\n\nsky\n\xff\n")))
    assert main(["chat", str(chat_run), "--temperature=0", "--max-new-tokens=6"]) == 2
    out, err = capsys.readouterr()
    assert out.startswith("\\x1b[2J\n")
    assert "\x1b" not in out
    assert len(prompts) == 2
    assert SAYINGS["clear"] in prompts[1]
    assert "standard input, line 4" in err


def test_ctrl_c_stops_an_answer_and_ctrl_d_the_conversation(chat_run, prompts, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

        def write(self, text):
            if text == "l" and len(prompts) == 1:
                signal.raise_signal(signal.SIGINT)
            return super().write(text)

    handler = signal.getsignal(signal.SIGINT)  # a background job's is to ignore it
    monkeypatch.setattr(sys, "stdin", Terminal(f"sky\n{'a' * 96}\nmood\n"))
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    assert main(["chat", str(chat_run), "--temperature=0", "--max-new-tokens=6"]) == 0
    assert screen.getvalue().startswith("> bl\n> > ")
    assert prompts[1] == "User:\nsky\n\nAssistant:\nblUser:\nmood\n\nAssistant:\n"
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_model_without_a_chat_template_is_refused(finished_run, capsys):
    assert main(["chat", str(finished_run.dir)]) == 2
    assert "has no chat template" in capsys.readouterr().err
