"""Several sources in one corpus: their shares, their order, and what is downloaded."""

import json
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nanochat.cli import main
from nanochat.data import rows as rows_module
from nanochat.data.pack import PackSettings
from nanochat.data.pack import pack as pack_rows
from nanochat.data.rows import PackedCorpus, validate_sources
from nanochat.ingest.corpus import Corpus
from nanochat.ingest.sources import CLIMBMIX
from nanochat.runtime.console import UserError
from nanochat.tokenizer.bpe import SMALLEST_VOCABULARY, Tokenizer
from tests.data.test_corpus import hub  # noqa: F401
from tests.data.workspaces import json_lines, parquet, run_data, snapshot, stored, write_files
from tests.helpers import ROOT, in_process, metrics
from tests.toy import fresh, weights_bytes


def texts(letter, count, start=0):
    return [f"{letter * 30} {index:05}" for index in range(start, start + count)]


def write(folder, **counts):
    write_files(folder, {f"{key}.jsonl": json_lines({"text": t} for t in texts(key, n)) for key, n in counts.items()})
    return [folder / f"{key}.jsonl" for key in counts]


def letters(documents):
    return Counter(text[0] for text in documents)


def pack(out):
    main(["tokenizer", "--dir", str(out), "--vocab-size", str(SMALLEST_VOCABULARY)])
    main(["pack", "--dir", str(out), "--max-seq-len", "36"])
    return reopened(out)


def reopened(out, **options):
    return PackedCorpus.open(out, Tokenizer.load(out / "tokenizer"), out / "tokenizer", **options)


def test_without_shares_all_of_each_source_is_used(tmp_path):
    a, b = write(tmp_path, a=300, b=100)
    main(["data", "--source", str(a), "--dir", str(tmp_path / "out"), "--source", str(b)])
    train, val = stored(tmp_path / "out")
    assert sorted(train + val) == texts("a", 300) + texts("b", 100) and letters(val) == {"a": 15, "b": 5}


@pytest.mark.parametrize(("count", "said"), [(2000, "the rest is not used"), (100, "repeats: 2.5 times")])
def test_shares_hold_whether_a_source_is_long_or_short(tmp_path, capsys, count, said):
    train, val = run_data(tmp_path / "out", write(tmp_path, b=count, a=1000), mix=(20, 80))
    assert letters(train)["a"] == 950 and letters(train)["b"] == pytest.approx(950 / 4, abs=2)
    assert not set(train) & set(val) and set(letters(val)) == {"a", "b"}
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("mix", "cause"), [((1,), "1 shares for 2"), ((1, 0), "above zero")])
def test_bad_shares_are_refused(tmp_path, mix, cause):
    with pytest.raises(UserError, match=cause):
        run_data(tmp_path / "out", write(tmp_path, a=9, b=9), mix=mix)


@pytest.mark.parametrize("mix", [(), (80, 20)])
def test_from_the_hub_only_what_is_needed_arrives_and_in_the_planned_order(hub, tmp_path, mix):  # noqa: F811
    hub.add(CLIMBMIX, {f"shard_{i:05}.parquet": parquet(text=texts("a", 200, 200 * i)) for i in range(4)})
    hub.add("some/text", {f"train-{i}.parquet": parquet(text=texts("b", 200, 200 * i)) for i in range(4)})
    hub.fail("train-2.parquet" if not mix else "train-1.parquet", "missing")  # it is not needed
    out, flags = tmp_path / "out", {"mix": mix, "shards": 2}
    train, _ = run_data(out, ["climbmix", "hf:some/text"], **flags)
    assert letters(train)["a"] == 400 and letters(train)["b"] == pytest.approx(100 if mix else 400, rel=0.05)
    planned = json.loads((out / "corpus/config.json").read_text())["plan"]["shards"]
    assert planned == list(Corpus.open(out).names)
    assert [name[-9] for name in planned] == list("121212")
    before = snapshot(out)
    (out / "corpus" / planned[-1]).unlink()
    run_data(out, ["climbmix", "hf:some/text"], **flags)
    assert snapshot(out) == before


@pytest.mark.slow
@pytest.mark.parametrize("stalled", ["shard_00001.parquet", "train-1.parquet"])
def test_a_mixture_is_packed_while_a_download_stalls(hub, tmp_path, stalled):  # noqa: F811
    hub.add(CLIMBMIX, {f"shard_{i:05}.parquet": parquet(text=texts("a", 200, 200 * i)) for i in range(7)})
    hub.add("some/text", {f"train-{i}.parquet": parquet(text=texts("b", 60, 60 * i)) for i in range(4)})
    hub.fail(stalled, "stall")
    out, rows = tmp_path / "out", tmp_path / "out/rows/train"
    settings = PackSettings(dir=out, max_seq_len=36, tokenizer=ROOT / "tests/fixtures/release/out/tokenizer", wait=True)
    with ThreadPoolExecutor() as pool:
        data = pool.submit(run_data, out, ["climbmix", "hf:some/text"], mix=(80, 20), shards=2)
        packing = pool.submit(pack_rows, settings)
        try:
            while not (hub.downloads[stalled] and (rows / "shard_00000_2.bin").exists()):
                assert not data.done() and not packing.done(), (data.exception(), packing.exception())
                time.sleep(0.01)
            assert (rows / "shard_00000_1.bin").exists() and not (out / "corpus/train/shard_00001_2.parquet").exists()
        finally:
            hub.release()
    assert letters(data.result()[0])["a"] == 400 and len(packing.result()["files"]) == 6
    assert not hub.downloads["train-2.parquet"]


@pytest.fixture
def short_spans(monkeypatch):
    monkeypatch.setattr(rows_module, "SHUFFLE_SPAN", 64)


def share_of_b(rows, start, stop):
    return np.mean(rows.shuffled(start, stop, seed=0).inputs[:, 5] == ord("b"))


def test_every_stretch_of_a_folder_holds_all_of_it(tmp_path, short_spans):
    write(tmp_path / "in", a=1000, b=1000)
    _, val = run_data(tmp_path / "out", tmp_path / "in")
    assert 35 < letters(val)["b"] < 65
    rows = pack(tmp_path / "out").train
    assert all(0.35 < share_of_b(rows, start, start + 190) < 0.65 for start in range(0, 1900, 190))


def test_a_stored_corpus_and_a_stopped_run_keep_their_order(tmp_path, short_spans):
    write(tmp_path / "in", a=1000, b=1000)
    out = tmp_path / "out"
    run_data(out, tmp_path / "in")
    new = pack(out)
    settings = json.loads((out / "rows/config.json").read_text())["settings"]
    resumed = reopened(out, resumes=rows_module.fingerprint(settings))
    assert resumed.fingerprint != new.fingerprint and share_of_b(resumed.train, 0, 900) == 0

    config = json.loads((out / "corpus/config.json").read_text())
    del config["shuffled"], config["disjoint"]
    for folder in "corpus", "rows", "tokenizer":
        shutil.rmtree(out / folder)
    write_files(out, {"corpus/config.json": json.dumps(config)})
    assert run_data(out, tmp_path / "in") == [texts("a", 1000) + texts("b", 901), texts("b", 99, 901)]
    assert share_of_b(pack(out).train, 0, 900) == 0


def test_each_source_is_validated_and_shown(tmp_path, capsys):
    run_data(tmp_path / "out", write(tmp_path, b=400, a=400), mix=(25, 75))
    packed = pack(tmp_path / "out")

    def letter(rows, max_tokens):
        return float(rows.read(np.arange(len(rows))).inputs[:, 5].mean())

    assert validate_sources(letter, packed, 999) == {
        "val_bpb": pytest.approx(97.25, abs=0.01),
        "val_bpb_by_source": [ord("b"), ord("a")],
    }
    assert validate_sources(letter, packed, 999, alone=1)["val_bpb"] == ord("b")
    main(["inspect", "--dir", str(tmp_path / "out")])
    shown = capsys.readouterr().out
    assert "b.jsonl: 25." in shown and "1.00 bytes a token" in shown and "b│b│b" in shown and "row: <|bos|>" in shown


def test_training_and_eval_report_each_source(tmp_path):
    out = tmp_path / "out"
    run_data(out, write(tmp_path, b=400, a=400), mix=(25, 75))
    pack(out)
    words = [*fresh(out, "base", 2), "--total-batch-size", 72]
    with pytest.raises(UserError, match="from 1 to 2"):
        in_process(*words, "--val-source", 3)
    in_process(*words, "--val-source", 2)
    lines = map(json.loads, (out / "base/metrics.jsonl").read_text().splitlines())
    last = [line for line in lines if "val_bpb" in line][-1]
    assert last["val_bpb"] == last["val_bpb_by_source"][1] != last["val_bpb_by_source"][0]
    in_process("eval", "--dir", out, "--model", out / "base/model", "--suite", "bpb", "--json", out / "bpb.json")
    report = json.loads((out / "bpb.json").read_text())
    assert report["val_bpb_by_source"] == pytest.approx(last["val_bpb_by_source"], rel=0.01)


def test_a_run_on_rows_that_were_made_again_resumes_in_its_own_order(tmp_path, short_spans):
    write(tmp_path / "in", a=200, b=200)
    out = tmp_path / "out"
    run_data(out, tmp_path / "in")
    pack(out)
    done = (out / "rows/done.json").read_text()
    write_files(out, {"rows/done.json": done.replace('"shuffled": true', '"shuffled": false')})
    words = [*fresh(out, "base", 2), "--total-batch-size", 72]
    in_process(*words)
    write_files(out, {"rows/done.json": done})
    in_process(*words)  # not refused for having other rows
    in_process(*words, "--name", "new")
    assert weights_bytes(out / "base") != weights_bytes(out / "new")


def test_training_on_one_source_of_a_mixture_is_training_on_that_source_alone(tmp_path):
    sources, mixed, alone = write(tmp_path, b=400, a=400), tmp_path / "mixed", tmp_path / "alone"
    for out, source in ((mixed, sources), (alone, sources[1])):
        run_data(out, source)
        pack(out)
    in_process(*fresh(alone, "base", 3), "--total-batch-size", 72)
    words = [*fresh(mixed, "base", 3), "--total-batch-size", 72]
    in_process(*words, "--train-source", 2, "--val-source", 2)
    assert weights_bytes(mixed / "base") == weights_bytes(alone / "base")
    assert metrics(mixed / "base", "val_bpb") == metrics(alone / "base", "val_bpb")
    for flags, cause in (([], "--train-source was 2, now None"), (["--train-source", 0], "from 1 to 2")):
        with pytest.raises(UserError, match=cause):
            in_process(*words, *flags)
    with pytest.raises(UserError, match="Put --val-source in --both"):
        in_process(
            "compare", "--dir", mixed, "--a=--recipe d22-fast", "--b=--recipe d22-hour", "--both=--total-batch-size 72"
        )


def test_rows_of_many_files_are_each_read_once_an_epoch(tmp_path):
    files = [tmp_path / f"{index}.bin" for index in range(rows_module.OPEN_FILES + 1)]
    for index, file in enumerate(files):
        rows_module.write_rows(file, [(np.full(3, 2 * index + row), np.ones(3, bool)) for row in (0, 1)], 2, 300)
    batch = rows_module.Rows(files, 2, 300, shuffle_all=True).shuffled(0, 2 * len(files), seed=0)
    assert list(batch.inputs[:, 0]) == list(rows_module.permutation(2 * len(files), 0, 0, 0)) and batch.mask.all()
