import re
from pathlib import Path

from setuptools import find_packages, setup

OPTIONAL = {
    "lm-eval": ["lm_eval>=0.4.13,<0.5"],
    "report": ["matplotlib>=3.11,<4"],
    "retrieval": ["sentence-transformers>=6.3,<7"],
    "tensorboard": ["tensorboard>=2.22,<3"],
    "wandb": ["wandb>=0.32,<0.33"],
}

setup(
    name="dstrain",
    version=re.search(r'__version__ = "(.+)"', Path("dstrain/__init__.py").read_text())[1],
    description="Diffusion adaptation and instruction tuning on DeepSpeed ZeRO-3",
    python_requires=">=3.11",
    packages=[*find_packages(include=["dstrain", "dstrain.*"]), "dstrain.ds_configs", "dstrain.slurm"],
    package_dir={"dstrain.ds_configs": "ds_configs", "dstrain.slurm": "slurm"},
    package_data={
        "dstrain": ["py.typed"],
        "dstrain.ds_configs": ["*.json"],
        "dstrain.recipes": ["*.yaml", "*.json", "*.jsonl"],
        "dstrain.studies.pages": ["*.html"],
        "dstrain.slurm": ["*.sbatch", "*.yaml"],
    },
    entry_points={"console_scripts": ["dstrain = dstrain.cli:main"]},
    install_requires=[
        "datasets>=5.2,<6",
        "deepspeed==0.20.3",  # dstrain.engine relies on internals of ZeRO-3
        "hjson",  # DeepSpeed reads its files with it
        "huggingface_hub>=2.8,<3",
        "jinja2>=3.1,<4",
        "mpi4py>=4.1,<5",
        "numpy>=2.4,<3",
        "peft>=0.22,<0.23",
        "psutil>=7.2,<8",
        "pyarrow>=27",
        "pydantic>=2.14,<3",
        "pydantic-core",  # pydantic pins its version
        "python-calamine>=0.12,<0.13",
        "PyYAML>=6,<7",
        "regex>=2025.10",
        "rich>=15,<16",
        "rouge-score>=0.1.2,<0.2",
        "sacrebleu>=2.6,<2.7",  # the bootstrap takes its statistics from private methods
        "safetensors>=0.8,<0.9",
        "scipy>=1.17,<2",
        "sentencepiece>=0.2,<0.3",
        "tokenizers>=0.23,<0.24",
        "torch>=2.11",
        "transformers>=5.27,<5.28",
        "typer>=0.29,<0.30",
        "xopen>=2.1,<3",
        "xxhash>=4.1,<5",
    ],
    extras_require={
        "bench": ["accelerate", "torchmetrics", "trl"],
        **OPTIONAL,
        "dev": [
            *(requirement for requirements in OPTIONAL.values() for requirement in requirements),
            "hypothesis",
            "import-linter",
            "mpich",
            "mypy",
            "openpyxl",
            "pytest",
            "pytest-xdist",
            "ruff",
            "triton>=3.6; sys_platform == 'linux'",
            "types-PyYAML",
        ],
    },
)
