"""Memory and traffic of one rank under `--parallel fsdp` in bf16 with AdamW. Calculated from the shapes: nothing runs.

python benchmarks/scaling.py
"""

from palm_flash.layers.config import PRESETS, PaLMConfig

# preset, GPUs, tokens in a rank's micro-batch, processes in a ring
CASES = (("8b", 8, 16_384, 1), ("8b", 8, 16_384, 8), ("62b", 64, 8192, 1))


def costs(config: PaLMConfig, ranks: int, tokens: int, ring: int) -> dict[str, float]:
    """In bytes, with activation checkpointing. The norms' gains are too small to count."""
    embedding = config.num_tokens * config.dim
    block = (config.matrix_weights - embedding) // config.depth
    blocks, others = block * config.depth, (ranks - 1) / ranks
    projection, hidden = sum(config.parts), config.attn_width + config.ff_width
    held = {
        "Slices: fp32 weights, gradients and two moments": 16 * config.matrix_weights / ranks,
        "Whole embedding: fp32 weight, bf16 copy, two fp32 gradients": 14 * embedding,
        "Blocks in flight: two in bf16, one gradient in bf16 and fp32": 10 * block,
        "Each block's input": 2 * tokens * config.dim * config.depth,
        "One block's activations and their gradients": 4 * tokens * (projection + hidden + 2 * config.dim),
    }
    # Keys and values go round in the forward pass, its repeat and the backward pass; their gradients once, in fp32.
    hops = (3 * 4 * (ring - 1) + 8 * ring) * (ring > 1)
    sent = {
        "Sent: weights, the blocks twice in bf16 and the embedding once": others * 4 * (blocks + embedding),
        "Sent: fp32 gradients": others * 4 * config.matrix_weights,
        "Sent: ring attention": hops * tokens * config.dim_head * config.depth,
    }
    return held | {"**Memory**": sum(held.values())} | sent | {"**Sent for each micro-batch**": sum(sent.values())}


def main() -> None:
    columns = [costs(PRESETS[name], *rest) for name, *rest in CASES]
    titles = (f"{name} on {ranks}" + f", ring of {ring}" * (ring > 1) for name, ranks, _, ring in CASES)
    print("| GiB a rank, calculated |", " | ".join(titles), "|\n|---|" + "---:|" * len(CASES))
    print("| Tokens a rank in a micro-batch |", " | ".join(f"{case[2]:,}" for case in CASES), "|")
    for row in columns[0]:
        print(f"| {row} |", " | ".join(f"{column[row] / 2**30:.1f}" for column in columns), "|")


if __name__ == "__main__":
    main()
