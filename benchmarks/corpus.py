"""Speed and peak memory of encoding a corpus, beside `tokenizers`' own batch encoding of text that is in memory.

python benchmarks/corpus.py novels.txt bpe --separator '\\f' --copies 10
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path

from palm_flash.data.corpus import load_corpus
from palm_flash.data.corpus.documents import Reading
from palm_flash.data.tokenizer import load_tokenizer


def measure(name, size, work):
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    speeds = {"mb_per_second": time.perf_counter() - wall, "mb_per_cpu_second": time.process_time() - cpu}
    speeds = {unit: round(size / 1e6 / seconds, 2) for unit, seconds in speeds.items()}
    print(json.dumps({"case": name, "mb": round(size / 1e6), **speeds, "peak_mib": peak_mib()}), flush=True)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024  # on Linux


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a plain text file")
    parser.add_argument("tokenizer")
    parser.add_argument("--separator")
    parser.add_argument("--copies", type=int, default=1, help="read the file this many times over")
    parser.add_argument("--peer", action="store_true", help="then time the library alone")
    args = parser.parse_args()
    tokenizer, size = load_tokenizer(args.tokenizer), args.text.stat().st_size
    print(json.dumps({"case": "imports", "peak_mib": peak_mib()}))
    with tempfile.TemporaryDirectory() as os.environ["PALM_FLASH_CACHE"]:
        files, reading = [args.text] * args.copies, Reading(separator=args.separator)
        for name in ("first start", "cached"):
            measure(name, size * args.copies, lambda: load_corpus(files, tokenizer, reading))
    if args.peer:
        text = args.text.read_text()
        for length in (2**11, 2**15):
            texts, count = [text[at : at + length] for at in range(0, len(text), length)], 2**22 // length
            batches = [texts[at : at + count] for at in range(0, len(texts), count)]
            counts = (len(tokenizer.backend.encode_batch_fast(batch, add_special_tokens=False)) for batch in batches)
            measure(f"encode_batch_fast, texts of {length} characters", size, lambda counts=counts: sum(counts))


if __name__ == "__main__":
    main()
