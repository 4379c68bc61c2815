"""The whole config, and the sections that describe a run, its validation and its records."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from moe_train.config.data import DataConfig
from moe_train.config.diagnostics import AlarmsConfig, DynamicsConfig, RecoveryConfig
from moe_train.config.extensions import EXTENSIONS, Extension, chosen_by
from moe_train.config.fields import (
    Count,
    Fixed,
    Free,
    NonNegative,
    Positive,
    Section,
    Size,
    Steers,
    Text,
    listed,
)
from moe_train.config.model import ModelConfig
from moe_train.config.objective import ObjectiveConfig
from moe_train.config.routing import BalanceConfig
from moe_train.config.seams import REWARDS
from moe_train.config.size import SizeConfig
from moe_train.config.stages import StageConfig
from moe_train.config.training import OptimConfig, TrainConfig
from moe_train.errors import first_that_holds

_GUESSED_PROMPT = 256  # tokens, until the data has been read


class RunConfig(Section):
    name: Free[Text | None] = None
    """The run's name in MLflow and W&B. Default: the name of its folder."""
    dir: Free[Text | None] = None
    """The run folder. Default: `runs/PRESET` or `runs/FILE`, numbered if another run is there."""
    seed: Fixed[Count] = 0
    """Decides the initial weights and, unless `data.seed` is given, the data order."""
    resume: Free[Literal["auto", "never"]] = "auto"
    """`auto` continues from the folder's newest checkpoint; `never` refuses a used folder."""
    init_from: Fixed[Text | None] = None
    """Another run, or one of its checkpoints, whose weights and tokenizer this run starts with. \
The run records the checkpoint here."""
    fork_from: Free[Text | None] = None
    """Another run, or one of its checkpoints, that this run continues in a folder of its own. \
The run records the checkpoint here."""
    timeout: Free[Annotated[Positive, Field(le=1e7)]] = 1800.0
    """With several ranks, the timeout in seconds for start-up, each step and each save."""


class EvalConfig(Section):
    every: Count = 100
    """Steps between validations; 0 is none. One always runs at the end, and for a fine-tune also \
at step 0."""
    patience: Size | None = None
    """Stop after this many consecutive validations without an improvement. Default: never."""
    min_delta: NonNegative = 0.0
    """How far the validation loss must fall for `patience` to count it as an improvement."""
    reward: Annotated[str, BeforeValidator(REWARDS.check)] | None = None
    """Score the model's own answers to the validation chats, at step 0 and at each validation: \
`exact`, `number`, `json` or `package.module:function`."""
    reward_limit: Size = 128
    """Maximum number of rows that are answered."""
    reward_max_new_tokens: Size | None = None
    """Tokens after which an answer is cut off. Default: `objective.max_new_tokens` in a run that \
samples, or else twice those of the rows' longest answer, and at least 256."""
    tasks: Annotated[list[Text], BeforeValidator(listed)] = Field(default_factory=list)
    """lm-eval tasks to run in training: names, or task files. They need the `eval` extra."""
    tasks_every: Count = 0
    """Steps between runs of the tasks. They always run at the end; with 0, only then."""
    tasks_limit: Size | None = None
    """Maximum number of examples for each task. Default: all."""
    tasks_chat: bool | None = None
    """Put the tasks' prompts through the chat template. Default: if the run trains on chats."""
    tasks_fewshot: Count | None = None
    """Solved examples before each of a task's questions. Default: the task's own number."""


class CheckpointConfig(Section):
    every: Count = 100
    """Steps between checkpoints. One is always saved at the end; with 0, only then."""
    every_minutes: Positive | None = None
    """Also save when the last checkpoint is this many minutes old."""
    keep: Size = 3
    """How many of the newest checkpoints to keep."""
    keep_best: bool = True
    """Also save and keep the step with the lowest validation loss."""
    background: bool | Literal["auto"] = "auto"
    """Write from a copy in memory while training goes on. `auto` does so from 100 MB a rank, if \
memory allows, the model is not quantised, and no callback has `on_save`."""


class LogConfig(Section):
    every: Size = 10
    """Steps between logged metrics."""
    diag_steps: Count = 10
    """Log each of this many first steps, with `[diag]` lines."""
    sample_tokens: Count = 96
    """Tokens in the text sample at the end, up to the model's maximum length. 0 is off. For a \
fine-tune the default is 32."""
    mlflow: bool = True
    """Send the run to MLflow."""
    tensorboard: bool = False
    """Write the metrics for TensorBoard, in the run folder. It needs the `tensorboard` extra."""
    wandb: bool = False
    """Send the run to Weights & Biases. It needs the `wandb` extra."""
    report: bool = True
    """Write `report.html` when the run ends."""
    share_text: bool = False
    """Let MLflow's copy of the report keep its validation text and error messages."""
    experiment: Text = "moe-train"
    """The MLflow experiment, and the W&B project."""
    peak_tflops: Positive | None = None
    """One rank's peak TFLOP/s, for `train/mfu`. Default: measured on a matmul at the start."""
    profile_steps: tuple[Size, Size] | None = None
    """The first and last step of a torch profiler trace."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.profile_steps and self.profile_steps[0] > self.profile_steps[1]:
            raise ValueError("log.profile_steps must be [FIRST, LAST], in that order")
        return self


class Config(Section):
    run: RunConfig = Field(default_factory=RunConfig)
    size: Free[SizeConfig] = Field(default_factory=SizeConfig)
    model: Fixed[ModelConfig] = Field(default_factory=ModelConfig)
    balance: Steers[BalanceConfig] = Field(default_factory=BalanceConfig)
    objective: Fixed[ObjectiveConfig] = Field(default_factory=ObjectiveConfig)
    data: DataConfig = Field(default_factory=DataConfig)
    optim: Steers[OptimConfig] = Field(default_factory=OptimConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    eval: Free[EvalConfig] = Field(default_factory=EvalConfig)
    checkpoint: Free[CheckpointConfig] = Field(default_factory=CheckpointConfig)
    log: Free[LogConfig] = Field(default_factory=LogConfig)
    alarms: Free[AlarmsConfig] = Field(default_factory=AlarmsConfig)
    recovery: Free[RecoveryConfig] = Field(default_factory=RecoveryConfig)
    dynamics: Free[DynamicsConfig] = Field(default_factory=DynamicsConfig)
    stages: Steers[Annotated[list[StageConfig], BeforeValidator(listed)]] = Field(
        default_factory=list
    )

    @property
    def first_steps(self) -> list[int]:
        """The first step of each stage, and of what comes before them."""
        return sorted({1, *(stage.step for stage in self.stages)})

    @property
    def sequence_lengths(self) -> list[int]:
        """Each sequence length that some stage has, the shortest first."""
        return sorted({self.at(step).data.seq_len for step in self.first_steps})

    def at(self, step: int) -> Self:
        """Return the config as it holds in that step, without stages."""
        if not self.stages:
            return self
        config = self.model_copy(deep=True, update={"stages": []})
        for stage in (stage for stage in self.stages if stage.step <= step):
            config.train.batch_size = stage.batch_size or config.train.batch_size
            config.data.seq_len = stage.seq_len or config.data.seq_len
            config.model.rope_theta = stage.rope_theta or config.model.rope_theta
            if stage.weights:
                for name, source in config.data.train.items():
                    source.weight = stage.weights.get(name, 0.0)
        return config

    @property
    def step_sequences(self) -> int:
        """The sequences of one step. In a run that samples, `train.batch_size` counts prompts."""
        samples = self.objective.samples if self.objective.samples_batches else 1
        return self.train.batch_size * samples

    @property
    def reward_max_new_tokens(self) -> int | None:
        """The tokens of a validation's answers, unless the rows' own answers are to decide."""
        trained = self.objective.max_new_tokens if self.objective.samples_batches else None
        return self.eval.reward_max_new_tokens or trained

    @property
    def reward_settings(self) -> tuple[object, ...]:
        """The settings that decide `val/reward`. A run that has none gives an empty tuple."""
        limits = self.eval.reward_limit, self.reward_max_new_tokens
        if self.eval.reward:
            return [self.eval.reward], None, *limits
        if self.objective.reward:
            return self.objective.reward, self.objective.reward_weights, *limits
        return ()

    @property
    def loss_settings(self) -> tuple[object, ...]:
        """The settings that decide `val/loss`, of those that a resume may change."""
        if self.objective.reward:
            return self.reward_settings
        return (self.eval.reward_limit,) if self.objective.samples_batches else ()

    @property
    def data_seed(self) -> int:
        """The seed that decides the order of the training sequences."""
        return self.run.seed if self.data.seed is None else self.data.seed

    @property
    def is_fine_tune(self) -> bool:
        """Whether the run starts from trained weights."""
        return bool(self.model.pretrained or self.run.init_from)

    @property
    def inherits_model(self) -> bool:
        """Whether the run takes its model's sizes and tokenizer from a stored model."""
        return self.is_fine_tune or bool(self.run.fork_from)

    @property
    def freezes_stored_weights(self) -> bool:
        """Whether some of the weights that the run starts from are never trained."""
        return self.inherits_model and bool(self.train.trains_in_part or self.train.freeze)

    @property
    def extension(self) -> Extension | None:
        """The extension that the run uses. A plain model of text has none."""
        return chosen_by(self)

    @property
    def trains_inherited_heads(self) -> bool:
        """Whether `model.mtp` is left to the number of heads that the starting model has."""
        is_suited = self.objective.name == "causal" and self._is_plain
        return is_suited and not (self.train.trains_some_experts or self.model.is_given("mtp"))

    @property
    def _is_plain(self) -> bool:
        model = self.model
        return not (self.extension or model.paths.enabled or model.connections.kind == "layers")

    @model_validator(mode="after")
    def _settle(self) -> Self:
        if self.is_fine_tune:
            self._settle_fine_tune()
        if self.model.pretrained:
            if self.size.is_set:
                raise ValueError(
                    "size is for a model from scratch; leave it or model.pretrained out"
                )
            self.data.derive("tokenizer", self.model.pretrained)
        elif self.train.lora.rank and not self.run.init_from:
            raise ValueError(
                "train.lora adapts a trained model; give model.pretrained or run.init_from"
            )
        if self.objective.name == "dpo":
            self.data.pairs = True
        if self.objective.name in ("dpo", "grpo"):
            self.optim.derive("lr", 2e-5 if self.train.lora.rank else 1e-6)
        if self.objective.samples_batches:
            self._settle_sampling()
        self._check_objective()
        for extension in EXTENSIONS:
            extension.load("settle")(self)
        self._check_extension()
        self._check_stages()
        return self

    def _settle_fine_tune(self) -> None:
        """Replace pre-training's defaults. The batch size and the length wait for the data."""
        optim = self.optim
        train = self.train
        data = self.data
        optim.derive("lr", 2e-4 if train.lora.rank else 5e-5)
        if self.extension and self.extension.trains_alone:  # its weights start anew
            return
        optim.derive("weight_decay", 0.0)
        if not optim.is_given("warmup_steps"):
            optim.derive("warmup_steps", None)
            optim.derive("warmup_ratio", 0.1)
        if not train.has_budget:
            train.derive("steps", None)
            train.derive("epochs", 3.0)
        data.derive("val_fraction", 0.08)
        data.derive("val_max_bytes", 1_000_000)
        self.log.derive("sample_tokens", 32)

    def _settle_sampling(self) -> None:
        """Give a run that learns from its own samples its defaults, and refuse what it lacks."""
        self.data.derive("seq_len", _GUESSED_PROMPT + self.objective.max_new_tokens)
        self.log.derive("every", 1)
        self.log.derive("diag_steps", 0)
        self.dynamics.derive("enabled", False)
        if self.objective.name == "grpo":
            # Without a signal they would be all the gradient, and Adam would take a full step.
            self.balance.derive("load", 0.0)
            self.balance.derive("z", 0.0)
        faults = {
            "needs a trained model; give model.pretrained or run.init_from": not self.is_fine_tune,
            "has no stages; go on with other settings by run.init_from": self.stages,
            "cannot count train.tokens ahead; give train.steps or train.epochs": self.train.tokens,
            "has batches of any shape, so train.compile must be off": self.train.compile,
            "needs whole sequences; set train.sequence_parallel=1": self.train.sequence_parallel
            > 1,
            "has no fixed text to probe, so dynamics.enabled must be off": self.dynamics.enabled,
            "has no given text to learn; leave objective.lm_share out": self.objective.lm_share,
            "never cuts or drops a prompt; leave data.truncate and data.drop_unrenderable out": (
                self.data.truncate or self.data.drop_unrenderable
            ),
        }
        if fault := first_that_holds(faults):
            raise ValueError(f"a run that learns from its own samples {fault}")

    def _check_stages(self) -> None:
        steps = [stage.step for stage in self.stages]
        sources = list(self.data.train)
        needed = [name for name, source in self.data.train.items() if source.weight != 0]
        if steps != sorted(set(steps)):
            raise ValueError(f"stages must be in the order of their steps, one for each: {steps}")
        for stage in self.stages:
            weights = stage.weights
            faults = {
                f"must give a weight for each of {', '.join(needed)}, and only for sources": (
                    weights is not None and not set(needed) <= set(weights) <= set(sources)
                ),
                "gives every source a weight of 0": weights and not any(weights.values()),
                "changes nothing": not str(stage),
            }
            if fault := first_that_holds(faults):
                raise ValueError(f"the stage at step {stage.step} {fault}")

    def _check_objective(self) -> None:
        objective = self.objective
        data = self.data
        name = objective.name
        is_of_text = not self.extension or self.extension.modality is None
        faults = {
            "model.pretrained goes on predicting the next token of text; for other objectives or "
            "other data, train from scratch": (
                self.model.pretrained and (objective.model_kind != "causal" or not is_of_text)
            ),
            "model.architecture predicts the next token of text; for other objectives or other "
            "data, leave it out": (
                self.model.architecture and (objective.model_kind != "causal" or not is_of_text)
            ),
            "objective.name=dpo tunes a trained model; give model.pretrained or run.init_from": (
                name == "dpo" and not self.is_fine_tune
            ),
            "data.pairs goes with objective.name=dpo, or with an objective of your own": (
                objective.is_built_in and data.pairs and name != "dpo"
            ),
            "train.select_experts needs a trained model; give model.pretrained or run.init_from": (
                self.train.selects_experts and not self.is_fine_tune
            ),
            "eval.reward is for a model that writes text token by token; leave it out": (
                self.eval.reward and (objective.model_kind != "causal" or not is_of_text)
            ),
            f"model.mtp cannot go with objective.name={name}, since its heads learn only beside "
            "the next token's loss; set model.mtp=0": self.model.mtp and name != "causal",
            "model.mtp is for a plain model of text, without paths or connections; set it to 0": (
                self.model.mtp and not self._is_plain
            ),
            "objective.mask_rate covers no position of a row; raise it, or data.seq_len": (
                name == "masked" and objective.mask_rate * data.seq_len < 1
            ),
        }
        if fault := first_that_holds(faults):
            raise ValueError(fault)

    def _check_extension(self) -> None:
        extension = self.extension
        if extension and self.objective.name not in extension.objectives:
            raise ValueError(
                f"objective.name={self.objective.name} cannot go with {extension.setting}, which "
                f"has losses of its own; choose from {', '.join(extension.objectives)}"
            )
