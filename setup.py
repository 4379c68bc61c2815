from pathlib import Path

from setuptools import find_packages, setup

TRITON = ["triton>=3.6; platform_system == 'Linux'"]
# models/finetune/lora.py builds on peft's layer classes, which change between minor versions.
LORA = ["peft>=0.22,<0.23"]
COMPRESSED = ["compressed-tensors>=0.21"]
EVAL = ["lm-eval>=0.4.13,<0.5"]
FLA = ["fla-core>=0.6.2,<0.7"]  # its modules move between minor versions
SEARCH = ["optuna>=5"]
TENSORBOARD = ["tensorboard>=2.20"]
WANDB = ["wandb>=0.32"]
GGUF = ["sentencepiece>=0.2"]  # for llama.cpp's converter
ONNX = ["onnx>=1.18", "onnxruntime>=1.22", "onnxscript>=0.7"]

setup(
    name="moe-train",
    version="0.2.0",
    description="Train Mixture-of-Experts language models on DeepSpeed, and see their routing",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[
        *find_packages(include=["moe_train", "moe_train.*"]),
        "moe_train_kernels",
        "moe_train_kernels.native",
    ],
    package_dir={"moe_train_kernels": "kernels/moe_train_kernels"},
    package_data={
        "moe_train": ["py.typed", "__init__.pyi"],
        "moe_train.config": ["presets/*.yaml", "ds_configs/*.json"],
        "moe_train.analysis.report": ["templates/*"],
        "moe_train_kernels": ["py.typed"],
        "moe_train_kernels.native": ["*.cpp", "*.h"],
    },
    install_requires=[
        "accelerate>=1.16,<2",
        "backports.zstd>=1.0; python_version < '3.14'",
        "datasets>=5.2",
        # engines/zero/private.py reads names that change between minor versions.
        "deepspeed>=0.20.3,<0.21",
        "duckdb>=1.4",
        "filelock>=3.13",
        "fsspec>=2023.1",
        "huggingface-hub>=2.4",
        "jinja2>=3.1",
        "lazy-loader>=0.4",
        "matplotlib>=3.9",
        "mlflow>=3.18,<4",
        "numpy>=2",
        "packaging>=24",
        "psutil>=5.9",
        "pyarrow>=21",
        "pydantic>=2.11,<3",
        "python-dateutil>=2.9",
        "pyyaml>=6",
        "rich>=14",
        "safetensors>=0.8",
        "tokenizers>=0.23",
        "torch>=2.11",
        "transformers>=5.27,<6",
        "xxhash>=3",
        "zstandard>=0.23",  # datasets needs it for a hub dataset in .zst files
    ],
    extras_require={
        "flash": ["flash-attn>=2.8"],
        "fla": FLA,
        "triton": TRITON,
        "lora": LORA,
        "compressed": COMPRESSED,
        "eval": EVAL,
        "search": SEARCH,
        "onnx": ONNX,
        "gguf": GGUF,
        "tensorboard": TENSORBOARD,
        "wandb": WANDB,
        "all": [*TRITON, *LORA, *COMPRESSED, *EVAL, *SEARCH, *ONNX, *GGUF, *TENSORBOARD, *WANDB],
        "dev": [
            *TRITON,
            *LORA,
            "bitsandbytes>=0.51",  # nf4 and int8 are tested against it
            *COMPRESSED,
            *FLA,
            *EVAL,
            *SEARCH,
            *ONNX,
            *GGUF,
            *TENSORBOARD,
            *WANDB,
            "hypothesis",
            "import-linter",
            "mypy",
            "playwright",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
            "trl",
            "types-python-dateutil",
            "types-PyYAML",
        ],
    },
    entry_points={"console_scripts": ["moe-train = moe_train.cli:main"]},
)
