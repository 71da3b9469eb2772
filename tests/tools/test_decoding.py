import dataclasses
import json
import warnings

import numpy as np
import pytest

from graphkiln.runtime import InputError, Word, load
from graphkiln.runtime.items.code import Code
from graphkiln.runtime.readers.alist import read_alist
from graphkiln.train import train
from graphkiln.train.checkpoint import Checkpoint, read_checkpoint
from graphkiln.train.original import predict_batched
from graphkiln.train.tasks.decoding.baselines import min_sum, sum_product
from graphkiln.train.tasks.decoding.channel import capacity_db, mixture_llr, transmit
from graphkiln.train.tasks.decoding.codes import random_code, seeded_code
from graphkiln.train.tasks.decoding.error_rates import error_rates
from graphkiln.train.tasks.decoding.task import word_records
from support import ROOT, real_data


def test_min_sum_sends_the_least_magnitude_of_the_others():
    llr = np.array([[0.4, -0.8, -2.0]])
    np.testing.assert_allclose(min_sum(Code(3, ((0, 1, 2),)), llr, 1), llr + 0.75 * np.array([-0.8, 0.4, 0.4]))


def test_the_mixtures_llrs_are_calibrated_and_the_plain_ones_are_not():
    sent, llr = transmit(seeded_code(), 3000, 4, 5, np.random.default_rng(0))
    for values, calibrated in ((mixture_llr(llr, 4, 5, 0.05), True), (llr, False)):
        said = np.mean(1 / (1 + np.exp(np.abs(values))))
        assert (said == pytest.approx(np.mean((values > 0) != sent), rel=0.03)) == calibrated


def test_the_intervals_cover_the_truth_although_errors_come_in_bursts():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        found = error_rates((rng.random((200, 1)) < 0.05) & (rng.random((200, 20)) < 0.3))
        covered.append(
            [found["bit_low"] <= 0.015 <= found["bit_high"], found["frame_low"] <= 0.05 <= found["frame_high"]]
        )
    assert np.all((np.mean(covered, axis=0) > 0.92) & (np.mean(covered, axis=0) < 0.995))


def test_soft_outputs_and_the_message_alone(cli, decoder_bundle, alist, tmp_path):
    np.save(tmp_path / "llr.npy", llr := np.random.default_rng(0).normal(size=(5, 7)))
    soft = load(decoder_bundle).predict(map(Word, llr))
    message = soft[:, read_alist(alist).message_bits]
    for flags, expected in ((["--soft"], soft), (["--info-bits"], message > 0), (["--soft", "--info-bits"], message)):
        cli("predict", decoder_bundle, tmp_path / "llr.npy", "--llr", *flags, "--out", tmp_path / "o.npy", "--force")
        np.testing.assert_array_equal(np.load(tmp_path / "o.npy"), expected)


def test_a_channel_of_ones_own_needs_only_its_llrs(cli, alist, decoder_checkpoint, tmp_path):
    np.save(tmp_path / "llr.npy", llr := np.random.default_rng(0).laplace(-2, 1.5, (300, 7)))
    own = "--data", alist, "--set", f"llrs={tmp_path / 'llr.npy'}"
    small = "--set", "epochs=1", "--set", "repeats=2", "--set", "words_per_epoch=64"
    assert cli("train", "ldpc-llr", *own, *small, "--out", tmp_path / "c").status == 0
    assert str(tmp_path) not in (tmp_path / "c/manifest.json").read_text()
    [score, *_] = cli("evaluate", tmp_path / "c", *own, "--json").json["scores"]
    assert (score["items"], score["condition"]["left_out"]) == (27, 273)
    own += "--set", "split=all"
    scores = cli("evaluate", tmp_path / "c", *own, "--beside", decoder_checkpoint, "--json").json["scores"]
    assert [score["method"] for score in scores] == ["model", "hard decisions", "sum-product", "min-sum", "fgnn"]
    assert scores[1]["metrics"]["bit_error_rate"] == pytest.approx(np.mean(llr > 0))
    np.save(tmp_path / "llr.npy", -llr)
    assert "log p(1)/p(0)" in cli("evaluate", tmp_path / "c", *own).err


def test_a_sweep_is_drawn(cli, decoder_checkpoint, alist, tmp_path):
    found = cli(
        "evaluate", decoder_checkpoint, "--data", alist, "--set", "words=20", "--plot", tmp_path / "p.svg", "--json"
    ).json
    assert len(found["scores"]) == 15 * 5
    assert "mixture sum-product" in (tmp_path / "p.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("db", "words", "ber", "fer"), [(1, 400, 3.97e-2, 0.477), (1.5, 1500, 8.64e-3, 0.116), (2, 8000, 1.19e-3, 0.0172)]
)
def test_sum_product_matches_the_published_wimax_error_rates(db, words, ber, fer):
    """AFF3CT's reference curve: flooding, 100 iterations. At rate 1/2, our SNR is Eb/N0."""
    code = read_alist(real_data("ldpc/WIMAX_288_576.alist"))
    sent, llr = transmit(code, words, db, 0, np.random.default_rng(0))
    found = error_rates(((sum_product(code, llr, 100) > 0) != sent)[:, code.message_bits])
    assert (found["bit_error_rate"], found["frame_error_rate"]) == pytest.approx((ber, fer), rel=0.3)


@pytest.mark.slow
def test_the_shipped_decoder_beats_the_authors_on_their_hardest_bursts(cli):
    flags = (
        "--data",
        real_data("ldpc/96.3.963.alist"),
        "--set",
        "snr_db=4",
        "--set",
        "burst=5",
        "--set",
        "baselines=false",
    )
    assert cli("evaluate", ROOT / "artifacts/ldpc", *flags, "--json").json["scores"][0]["metrics"]["bit_high"] < 0.0169


@pytest.mark.slow
def test_each_answer_says_whether_it_is_a_codeword(cli, shipped_decoder, graph_bundle, tmp_path):
    code = seeded_code()
    np.save(tmp_path / "llr.npy", llr := transmit(code, 40, 1.5, 0, np.random.default_rng(0))[1])
    rows = cli("predict", shipped_decoder, tmp_path / "llr.npy", "--llr", "--json").out.splitlines()
    bits, flags = zip(*((row["bit"], row["codeword"]) for row in map(json.loads, rows)), strict=True)
    assert list(flags) == [all(sum(word[i] for i in check) % 2 == 0 for check in code.checks) for word in bits]
    assert 0 < sum(flags) < 40
    done = cli("predict", shipped_decoder, tmp_path / "llr.npy", "--llr", "--info-bits", "--out", tmp_path / "o.npy")
    assert f"{40 - sum(flags)} are no codewords" in done.err
    flagged = "--llr", "--json", "--out", tmp_path / "p.npy"
    assert cli("predict", shipped_decoder, tmp_path / "llr.npy", *flagged).json["no_codewords"] == 40 - sum(flags)
    model = load(shipped_decoder)
    assert model.is_codeword(model.predict(map(Word, llr))).tolist() == list(flags)
    for other, message in ((model, "the code has 96 bits"), (load(graph_bundle), "only a decoder")):
        with pytest.raises(InputError, match=message):
            other.is_codeword(np.zeros((2, 5)))


@pytest.mark.slow
@pytest.mark.parametrize("receiver", ["127", "30", "inf", "punctured", "int8 by 4", "int8 by 16"])
def test_llrs_as_receivers_make_them_lose_little_against_sum_product_on_the_true_ones(shipped_decoder, receiver):
    sent, true = transmit(code := seeded_code(), 5000, 2, 0, np.random.default_rng(0))
    if receiver.startswith("int8"):
        llr = (int(receiver.split()[-1]) * true).round().clip(-128, 127).astype(np.int8)
    else:
        true[:, :8] = (0 if receiver == "punctured" else float(receiver)) * (2.0 * sent[:, :8] - 1)
        llr = true
    ours, theirs = load(shipped_decoder).predict(list(map(Word, llr))), sum_product(code, true.clip(-127, 127))
    assert 0 < ((ours > 0) != sent).any(1).sum() < 1.15 * ((theirs > 0) != sent).any(1).sum()
    assert receiver != "inf" or ((ours > 0) == sent)[:, :8].all()


@pytest.mark.slow
@pytest.mark.parametrize(("thresholds", "snr_db"), [((), 7.3), ((2,), 6.2)])
def test_true_llrs_in_one_or_two_levels_decode_as_with_sum_product_at_a_high_rate(thresholds, snr_db):
    """As flash memory is read."""
    code = random_code(rng := np.random.default_rng(0), np.full(360, 3), 60)
    sent, llr = transmit(code, 400, snr_db, 0, rng)
    level, wrong = np.digitize(np.abs(llr), thresholds), (llr > 0) != sent
    llr = np.sign(llr) * np.array([np.log(1 / wrong[level == k].mean() - 1) for k in np.unique(level)])[level]
    shipped = read_checkpoint(ROOT / "artifacts/ldpc")
    shipped = Checkpoint(dataclasses.replace(shipped.task, code=code), shipped.network)
    ours = np.array(predict_batched(shipped, word_records(sent, llr)))
    assert 0 < ((ours > 0) != sent).any(1).sum() < 1.25 * ((sum_product(code, llr) > 0) != sent).any(1).sum()


@pytest.mark.slow
def test_predict_warns_of_llrs_that_lose_much_in_the_reading(cli, shipped_decoder, tmp_path):
    sent, llr = transmit(seeded_code(), 20, 2, 0, np.random.default_rng(0))
    signs, first = 2.0 * sent - 1, np.arange(96) < 40
    for words, warning in (
        ((256 * llr).round(), None),
        (np.sign(llr), "20 of 20 words have one magnitude"),
        ((8 * llr + 128).round().clip(0, 255), "has a negative value"),
        (llr / 4, "seem to be scaled down"),
        (127 * signs * ~first, "±inf if none is"),
        (llr, None),
        ((32 * llr).round().clip(-128, 127), None),
        (np.where(first, 1e4 * signs, llr), None),
        (np.where(first, 0, np.inf * signs), None),
        (2.75 * np.sign(llr), None),
    ):
        np.save(tmp_path / "llr.npy", words.astype(float))
        err = cli("predict", shipped_decoder, tmp_path / "llr.npy", "--llr").err
        assert warning in err if warning else "warning" not in err
        with warnings.catch_warnings(record=True, action="always") as told:
            model = load(shipped_decoder)
            model.predict(map(Word, words))
            model.predict(list(map(Word, words)))
        assert [warning in str(each.message) for each in told] == [True] * bool(warning)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native-cpu", "onnxruntime-cpu"])
def test_llrs_far_off_their_scale_decode_as_well_as_true_ones(shipped_decoder, backend):
    sent, llr = transmit(seeded_code(), 400 if backend == "native-cpu" else 60, 3, 0, np.random.default_rng(0))
    model = load(shipped_decoder, backend)

    def lost(words):
        return ((model.predict(list(map(Word, words))) > 0) != sent).any(axis=1).sum()

    allowed = 1.2 * lost(llr) + 1
    assert allowed < 0.15 * len(sent)
    for words in (1000 * llr, (256 * llr).round(), (4096 * llr).round().clip(-32768, 32767), llr / 1000):
        assert lost(words) <= allowed


def test_the_papers_decoder_reads_llrs_far_off_their_scale_at_a_usual_one(decoder_bundle):
    llr = np.array([-3.1, -2.2, 1.5, -4.0, -3.3, -5.2, -2.9])
    true, large = load(decoder_bundle).predict([Word(llr), Word(1024 * llr)])
    np.testing.assert_allclose(large, true, rtol=1e-5)


@pytest.mark.parametrize("read", [Word, lambda bits: Word.received(bits, 2)])
def test_bits_are_no_llrs(read):
    with pytest.raises(InputError, match="only 0s and 1s"):
        read([0, 1, 1, 0, 1, 0, 0])


def test_puncturing_raises_the_rate():
    """Shannon's 2^(2R) - 1: at rate 1/2 it is 1, and at rate 2/3 it is 1.52."""
    whole = seeded_code()
    punctured = dataclasses.replace(whole, punctured=tuple(range(24)))
    assert [10 ** (capacity_db(code) / 10) for code in (whole, punctured)] == pytest.approx([1, 1.52], abs=1e-3)


def test_the_decoder_keeps_its_last_epoch_whatever_the_held_out_words_say(alist, tmp_path, monkeypatch):
    losses = iter(range(1, 9))
    monkeypatch.setattr("graphkiln.train.loop.epochs.score", lambda *_: {"loss": next(losses)})
    small = {"epochs": 2, "rounds": 1, "words_per_epoch": 2, "batch_size": 2, "held_out_words": 2}
    train("decoder", alist, out=tmp_path / "c", settings=small)
    assert json.loads((tmp_path / "c/manifest.json").read_text())["training"]["best_epoch"] == 2


def test_the_decoder_that_contains_sum_product_trains_both_networks_on_any_channel(alist, tmp_path):
    np.save(tmp_path / "llr.npy", np.random.default_rng(0).laplace(-2, 1.5, (300, 7)))
    small = {"epochs": 1, "rounds": 3, "words_per_epoch": 8, "batch_size": 2, "held_out_words": 10, "warmup_steps": 0}
    for k, own in enumerate(({}, {"llrs": str(tmp_path / "llr.npy"), "other_codes": 0, "other_channels": 0})):
        network = train("decoder", alist, out=tmp_path / str(k), settings=small | own).network
        assert network.channel.gain.weight.any() and network.correction[-1].weight.any()


def test_three_recorded_words_are_one_for_each_part(alist, tmp_path):
    def trained(count):
        np.save(file := tmp_path / f"{count}.npy", np.random.default_rng(0).normal(-2, 2, (count, 7)))
        settings = {"llrs": str(file), "epochs": 1, "words_per_epoch": 32, "rounds": 2}
        return train("decoder", alist, out=tmp_path / str(count), settings=settings).training["scores"]

    assert [part["items"] for part in trained(3).values()] == [1, 1]
    with pytest.raises(InputError, match="recorded words is 2"):
        trained(2)
