import gc
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("tests.support")

from tests.support.browser import browser  # noqa: E402, F401
from tests.support.ports import reserved_port  # noqa: E402
from tests.support.real_gpus import hide_gpus  # noqa: E402
from tests.support.text import write_corpus  # noqa: E402

gc.set_threshold(100_000)  # at the default, a tenth of the time goes on walking imported modules
os.environ.update(
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    DS_ACCELERATOR="cpu",
)
_MODULES = tempfile.TemporaryDirectory()  # transformers copies a model's own code there
os.environ.setdefault("HF_MODULES_CACHE", _MODULES.name)
for name in ("TRACKING_URI", "EXPERIMENT_NAME", "EXPERIMENT_ID", "RUN_ID"):
    os.environ.pop(f"MLFLOW_{name}", None)
for name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[name]
_WANDB_FILES = tempfile.TemporaryDirectory()
_NOWHERE = f"http://127.0.0.1:{reserved_port()}"
os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL=_NOWHERE,
    # Its monitor of the machine may ask a cloud's metadata service.
    WANDB_X_DISABLE_STATS="true",
    WANDB_X_DISABLE_META="true",
    WANDB_X_DISABLE_MACHINE_INFO="true",
    WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=_NOWHERE,
    WANDB_CONFIG_DIR=_WANDB_FILES.name,
    WANDB_CACHE_DIR=_WANDB_FILES.name,
    WANDB_DATA_DIR=_WANDB_FILES.name,
)
for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    """Only the kernels' tests use a GPU, and a process either sees it or does not.

    So it is hidden unless they run alone. In any other run, test_real_gpu.py starts them.
    """
    kernel_tests = Path(__file__).resolve().parent / "kernels"
    paths = [(config.invocation_params.dir / x.partition("::")[0]).resolve() for x in config.args]
    if not all(path.is_relative_to(kernel_tests) for path in paths):
        hide_gpus()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["MOE_TRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _private_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus_file(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture(scope="session")
def quick(corpus_file):
    """Overrides for a run that takes a fraction of a second."""
    return (
        f"data.train={corpus_file}",
        "data.vocab_size=300",
        "data.seq_len=32",
        "model.hidden_size=16",
        "model.layers=2",
        "model.heads=2",
        "model.moe.experts=4",
        "optim.warmup_steps=2",
        "train.steps=5",
        "train.batch_size=4",
        "log.every=1",
        "log.diag_steps=0",
        "log.sample_tokens=0",
        "log.mlflow=false",
        "log.report=false",
        "dynamics.enabled=false",
        "log.peak_tflops=1",
    )


@pytest.fixture(scope="session")
def tuning(quick):
    """The same for a pretrained model, which brings its own sizes, with as little validation."""
    kept = (key for key in quick if not key.startswith(("model.", "data.vocab_size")))
    return *kept, "data.val_fraction=0.02"


@pytest.fixture(scope="session")
def finished_run(quick, tmp_path_factory, _private_cache):
    """Tests must copy it before they change it."""
    import moe_train

    folder = tmp_path_factory.mktemp("finished") / "run"
    overrides = "train.steps=6", "checkpoint.every=3", "balance.bias_rate=0.01"
    return moe_train.train(None, *quick, *overrides, f"run.dir={folder}")
