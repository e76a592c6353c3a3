import pytest

from nanochat.data.hub_layout import choose_files
from nanochat.runtime.errors import UserError
from nanochat.runtime.hub import HubFile, Listing


def choose(names, cards=(), subset=None):
    listing = Listing([HubFile("a/b", "0", name, 100, "0") for name in sorted(names.split())], list(cards))
    return [" ".join(file.name for file in files) for files in choose_files(listing, "a/b", subset)]


def card(name, default=False, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "default": default, "data_files": files}


@pytest.mark.parametrize(
    ("names", "train", "validation"),
    [
        ("README.md .gitattributes dataset_infos.json a.jsonl b.jsonl.zst", "a.jsonl b.jsonl.zst", ""),
        (
            "data/train-0.parquet data/test-0.parquet data/validation-0.parquet",
            "data/train-0.parquet",
            "data/validation-0.parquet",
        ),
        ("train/0.csv test/0.csv dev/0.csv", "train/0.csv", "dev/0.csv"),
        ("wiki.train.txt wiki.valid.txt wiki.test.txt notes.txt", "wiki.train.txt", "wiki.valid.txt"),
        ("latest.txt contest.txt myTest.txt", "contest.txt latest.txt", ""),
        ("2023/0.parquet 2024/0.parquet all.csv", "2023/0.parquet 2024/0.parquet", ""),
        ("data/train_sft-0.parquet data/test_sft-0.parquet", "data/train_sft-0.parquet", ""),
    ],
)
def test_names_tell_the_splits(names, train, validation):
    assert choose(names) == [train, validation]


def test_the_card_counts_before_the_names():
    cards = [card("small", train="s/a*", test=["s/b*"]), card("large", default=True, train="l/**", dev="l/x/1.txt")]
    names = "s/a.txt s/b.txt l/0.txt l/x/0.txt l/x/1.txt"
    assert choose(names, cards) == ["l/0.txt l/x/0.txt", "l/x/1.txt"]
    assert choose(names, cards, "small") == ["s/a.txt", ""]
    assert choose(names, [{"config_name": "only", "data_dir": "s"}]) == ["s/a.txt s/b.txt", ""]


@pytest.mark.parametrize("cards", [[], [card("de", train="de/train*"), card("en", train="en/train*")]])
def test_several_subsets_need_a_choice(cards):
    names = "en/train.jsonl en/test.jsonl de/train.jsonl"
    with pytest.raises(UserError, match=r"several subsets\. Choose one of de, en, as in --source hf:a/b:de"):
        choose(names, cards)
    with pytest.raises(UserError, match=r"no subset 'fr'\. Choose one of de, en"):
        choose(names, cards, "fr")
    assert choose(names, cards, "en") == ["en/train.jsonl", ""]
    assert choose(names, cards, "*/train.*") == ["de/train.jsonl en/train.jsonl", ""]


def test_nothing_to_train_on():
    with pytest.raises(UserError, match="only test or validation"):
        choose("test.csv validation.csv")
    with pytest.raises(UserError, match="no file that ends in"):
        choose("README.md load.py all.zip")
