from setuptools import setup

CORE = ["torch>=2.6", "einops", "packaging", "beartype", "tqdm", "numpy", "safetensors", "jinja2>=3.1.6"]
FILES = ["fsspec[http]>=2024.12", "pyarrow", "filelock>=3.30", 'tomli; python_version < "3.11"']
EXTRAS = {
    "hub": ["tokenizers~=0.21", "huggingface_hub"],
    "parquet": [],  # now part of every install
    "plot": ["matplotlib"],
    "tensorboard": ["tensorboard"],
    "wandb": ["wandb>=0.19.10"],
    "gguf": ["gguf>=0.17"],
    "bitsandbytes": ["bitsandbytes>=0.48"],
    "torchao": ["torchao>=0.18"],
    "fp8": ["torchao>=0.17,<0.19"],  # as TORCHAO in training/precision.py
}
PEERS = ["transformers", "accelerate", "trl", "peft", "lm-eval", "palm-rlhf-pytorch==0.8.0", "loguru"]
TOOLS = ["pytest", "pytest-xdist", "hypothesis", "ruff", "mypy", "import-linter"]

setup(
    install_requires=CORE + FILES,
    extras_require={
        **EXTRAS,
        "flash-attn": ["flash-attn>=2.6,<3"],  # compiles against CUDA, so `dev` leaves it out
        "dev": [*(package for extra in EXTRAS.values() for package in extra), *PEERS, *TOOLS],
    },
)
