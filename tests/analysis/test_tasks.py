import json
from pathlib import Path

import pytest
import torch

import moe_train
from moe_train.cli import main
from tests.support.layouts import train_on
from tests.support.runs import series
from tests.support.text import OBJECTS, SUBJECTS

QUESTIONS = [
    {"q": f"{subject} mends", "choices": OBJECTS[n % 3 :][:3], "a": n % 3}
    for n, subject in enumerate(SUBJECTS)
]


@pytest.fixture
def task(tmp_path):
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in QUESTIONS))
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
