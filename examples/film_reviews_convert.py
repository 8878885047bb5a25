"""Turn the Large Movie Review Dataset (Maas et al. 2011) into the three files that film_reviews.py reads.

    python examples/film_reviews_convert.py aclImdb

It writes train.jsonl, unsup.jsonl and test.jsonl into the current folder, and replaces no file.
"""

import argparse
import json
import random
from pathlib import Path

from palm_flash.cli.flags import plain_errors

FOLDERS = {
    "train.jsonl": ("train/pos", "train/neg"),
    "unsup.jsonl": ("train/unsup",),
    "test.jsonl": ("test/pos", "test/neg"),
}
TEST_REVIEWS = 5000


def review(file: Path) -> dict:
    """200_8.txt has the rating 8. A review with no rating has a 0 there."""
    text, rating = file.read_text("utf-8").replace("<br />", "\n"), int(file.stem.rpartition("_")[2])
    return {"text": text, "rating": rating} if rating else {"text": text}


def convert(archive: Path) -> None:
    if taken := [name for name in FOLDERS if Path(name).exists()]:
        raise FileExistsError(f"{taken[0]} exists already; move it, or run this in another folder")
    if missing := [folder for folders in FOLDERS.values() for folder in folders if not (archive / folder).is_dir()]:
        raise FileNotFoundError(f"{archive} has no {missing[0]}; give the folder that aclImdb_v1.tar.gz unpacks to")
    for name, folders in FOLDERS.items():
        files = sorted(file for folder in folders for file in (archive / folder).glob("[0-9]*.txt"))
        random.Random(0).shuffle(files)
        files = files[:TEST_REVIEWS] if name == "test.jsonl" else files
        Path(name).write_text("".join(json.dumps(review(file)) + "\n" for file in files))
        print(f"{name}: {len(files):,} reviews")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("archive", type=Path, help="the unpacked archive, with its folders train and test")
    args = parser.parse_args()
    with plain_errors():
        convert(args.archive)


if __name__ == "__main__":
    main()
