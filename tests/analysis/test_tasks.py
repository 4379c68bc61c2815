import contextlib
import io
import json
import math
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train.analysis.tasks import Tasks
from moe_train.cli import main
from tests.support.layouts import train_here, train_on
from tests.support.ranks import run_ranks
from tests.support.runs import series
from tests.support.text import OBJECTS, SUBJECTS

QUESTIONS = [
    {"q": f"{subject} mends", "choices": OBJECTS[n % 3 :][:3], "a": n % 3}
    for n, subject in enumerate(SUBJECTS)
]


def write_rows(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def task(tmp_path):
    write_rows(QUESTIONS)
    (tmp_path / "task.yaml").write_text(
        "task: mending\ndataset_path: json\ntest_split: test\noutput_type: multiple_choice\n"
        "dataset_kwargs: "
        f"{{data_files: {{test: {tmp_path}/rows.jsonl}}, cache_dir: {tmp_path}/cache}}\n"
        "doc_to_text: q\ndoc_to_choice: choices\ndoc_to_target: a\nmetric_list: [{metric: acc}]\n"
    )
    return "task.yaml"


def accuracy(run):
    model, tokenizer, right = moe_train.load_model(run), moe_train.load_tokenizer(run), 0
    for row in QUESTIONS:
        scores, known = [], len(tokenizer.encode(row["q"]))
        for choice in row["choices"]:
            ids = torch.tensor(tokenizer.encode(f"{row['q']} {choice}"))
            chances = model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])
            scores.append(chances[known - 1 :].sum().item())
        right += scores.index(max(scores)) == row["a"]
    return right / len(QUESTIONS)


def test_a_task_file_scores_as_a_plain_loop_does_in_training_and_after(task, quick, capsys):
    run = moe_train.train(None, *quick, f"eval={{tasks: {task}, tasks_every: 2}}")
    logged, expected = series(run.dir, "tasks/mending/acc"), accuracy(run.dir)
    assert (list(logged), logged[5]) == ([2, 4, 5], pytest.approx(expected))
    assert 0 < expected < 1
    assert series(run.dir, "train/loss") == series(moe_train.train(None, *quick).dir, "train/loss")
    capsys.readouterr()
    assert main(["eval", str(run.dir), "--tasks", task, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == {"step": 5, "tasks/mending/acc": logged[5]}


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["zero3", "fsdp", "zero2+ep2"])
def test_tasks_run_on_sharded_models(layout, task, quick):
    run = train_on(layout, 2, None, *quick, f"eval={{tasks: {task}, tasks_every: 2}}")
    assert series(run, "tasks/mending/acc")[5] == pytest.approx(accuracy(run))


def test_a_task_that_cannot_load_stops_the_run_before_it_starts(task, quick, capsys):
    Path("rows.jsonl").unlink()
    for name, cause in {task: "cannot load the task", "absent.yaml": "neither a task file"}.items():
        assert main(["train", *quick, f"eval.tasks={name}"]) == 2
        assert cause in capsys.readouterr().err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("rows.jsonl", '"a": 2', '"a": null', "TypeError in process_results"),
        ("rows.jsonl", '"a": 2', '"a": 2,', "JSON parse error"),
        ("task.yaml", "doc_to_text: q", "doc_to_text: qq", "is qq, but the columns are q, choices"),
        ("task.yaml", "doc_to_text: q", "", "in doc_to_text"),
        ("task.yaml", "doc_to_text", "\tdoc_to_text", "line 6, column 1"),
    ],
)
def test_a_faulty_task_is_named_before_any_training(file, old, new, cause, task, quick):
    Path(file).write_text(Path(file).read_text().replace(old, new))
    with pytest.raises(moe_train.UserError, match=cause):
        moe_train.train(None, *quick, f"eval.tasks={task}")
    assert not Path("runs").exists()


def test_answers_that_match_no_choice_are_refused(task, capfd):
    Tasks([task], None)
    write_rows(QUESTIONS + [row | {"a": 3} for row in QUESTIONS[:2]])
    with pytest.raises(moe_train.UserError, match=r"the answer of 2 row\(s\) is neither"):
        Tasks([task], None)
    assert "not a git repository" not in capfd.readouterr().err


def as_kind(task, output_type, metric, more=""):
    head = (
        Path(task).read_text().replace("multiple_choice", output_type).partition("doc_to_text")[0]
    )
    ending = f"doc_to_text: q\ndoc_to_target: q\nmetric_list: [{{metric: {metric}}}]\n"
    Path(task).write_text(head + ending + more)


def test_a_text_is_scored_after_one_start_token_as_in_training(task, finished_run):
    as_kind(task, "loglikelihood_rolling", "bits_per_byte")
    model, tokenizer = (
        f(finished_run.dir) for f in (moe_train.load_model, moe_train.load_tokenizer)
    )
    texts, nats = [row["q"] for row in QUESTIONS], 0
    for text in texts:
        ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text)])
        nats -= model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None]).sum().item()
    scored = moe_train.evaluate(finished_run.dir, tasks=[task])["tasks/mending/bits_per_byte"]
    assert scored == pytest.approx(nats / math.log(2) / len("".join(texts).encode()), rel=1e-5)


@pytest.mark.parametrize(
    ("given", "cause"), [("until: [.]", r"\(256\)"), ("max_gen_toks: 4, beems: 2", "beems")]
)
def test_a_task_that_cannot_generate_stops_the_run_before_its_first_step(given, cause, task, quick):
    as_kind(task, "generate_until", "exact_match", f"generation_kwargs: {{{given}}}\n")
    with pytest.raises(moe_train.UserError, match=f"mending cannot generate.*{cause}"):
        moe_train.train(None, *quick, f"eval.tasks={task}", "run.dir=run")
    assert not list(Path("run").glob("checkpoints/*"))
    as_kind(task, "generate_until", "exact_match", "generation_kwargs: {max_gen_toks: 4}\n")
    assert moe_train.train(None, *quick, f"eval.tasks={task}", "run.dir=run").step == 5


def _run_and_output(layout, *overrides):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return train_here(layout, None, *overrides), output.getvalue()


@pytest.mark.matrix
@pytest.mark.parametrize("layout", ["zero3", "fsdp", "zero2+ep2"])
def test_sharded_models_write_a_tasks_answers_and_the_last_sample(layout, task, quick):
    settings = "generation_kwargs: {max_gen_toks: 6, until: [e]}\n"
    as_kind(task, "generate_until", "exact_match", settings)
    given = *quick, f"eval.tasks={task}", "log.sample_tokens=4"
    (run, output), _ = run_ranks(2, _run_and_output, layout, *given)
    assert 5 in series(run, "tasks/mending/exact_match")
    assert "Sample" in output
