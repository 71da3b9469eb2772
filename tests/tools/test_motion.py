import numpy as np
import pybvh
import pytest
import torch
from scipy.fft import idct
from scipy.spatial.transform import Rotation

from graphkiln.export import export
from graphkiln.runtime.items.skeleton import Clip, euler_angles, matrices
from graphkiln.runtime.readers.motion import read_bvh
from graphkiln.runtime.readers.text.files import File
from graphkiln.runtime.tasks.motion.codec import MotionCodec
from graphkiln.runtime.tasks.motion.config import cosine_basis
from graphkiln.train import train
from graphkiln.train.recipe import load_recipe
from graphkiln.train.tasks.motion.body_parts import body_parts, mirror_partners
from graphkiln.train.tasks.motion.data import H36M, read_recordings
from graphkiln.train.tasks.motion.task import MotionTask
from samples import write_bvh
from support import real_data

TINY = {"width": 16, "layers": 1, "epochs": 3, "windows_per_epoch": 1600, "learning_rate": 0.02, "warmup_steps": 0}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("motion")
    write_bvh(folder / "clips/walk.bvh")
    write_bvh(folder / "clips/test/walk.bvh", 200, phase=0.7)
    train("motion", folder / "clips", out=folder / "c", settings=TINY)
    export(folder / "c", folder / "clips", out=folder / "b", batch=2)
    return folder


def test_the_cosines_are_scipys_and_start_at_the_last_frame():
    waves = idct(np.eye(26)[1:9]).T
    np.testing.assert_allclose(cosine_basis(8, 25) * np.arange(1, 9), 26 * (waves[1:] - waves[0]), atol=1e-5)


@pytest.mark.slow
def test_a_dct_network_learns_and_is_scored_on_every_window(cli, served, tmp_path):
    train("motion", served / "clips", out=tmp_path / "c", settings=TINY | {"cosines": 10})
    result = cli("evaluate", tmp_path / "c", "--data", served / "clips", "--set", "windows=all", "--json")
    [*_, model, last] = result.json["scores"]
    assert model["items"] == 200 // 2 - 35 + 1
    assert model["metrics"]["position_10"] < last["metrics"]["position_10"] / 3


@pytest.mark.slow
def test_an_ensemble_is_the_mean_of_members_that_differ_and_it_exports(served, tmp_path):
    settings = TINY | {"members": 2, "epochs": 1, "windows_per_epoch": 320}
    run = train("motion", served / "clips", out=tmp_path / "c", settings=settings)
    inputs = run.task.with_structure({"poses": torch.randn(3, 10, len(run.task.mean), 6)})
    one, other = (member(inputs) for member in run.network.members)
    assert not torch.allclose(one, other, rtol=0.01)
    torch.testing.assert_close(run.network(inputs), (one + other) / 2)
    reports = export(tmp_path / "c", served / "clips", out=tmp_path / "b", batch=1)
    assert {each.backend for each in reports if each.passed} == {"onnxruntime-cpu", "native-cpu"}


def test_a_test_take_that_is_part_of_a_training_take_is_left_out(cli, served, tmp_path):
    write_bvh(tmp_path / "test/again.bvh", 200)
    assert "trained on all" in cli("evaluate", served / "c", "--data", tmp_path).err
    write_bvh(tmp_path / "test/new.bvh", 200, phase=0.7)
    scores = cli("evaluate", served / "c", "--data", tmp_path, "--json").json["scores"]
    assert {(s["condition"]["action"], s["condition"]["left_out"]) for s in scores} == {("new", 7), ("mean", 7)}


def windows_of(folder, **settings):
    recipe = load_recipe("motion", settings)
    return MotionTask.prepare(recipe.model, recipe.data, recipe.train, folder).batches


def test_a_take_may_be_played_to_its_very_last_frame(tmp_path):
    write_bvh(tmp_path / "walk.bvh", 422)
    assert np.arange(0, 350, 2 * 0.7)[-1] == 350  # By rounding. The take has 351 frames once its end is held out.
    assert len(windows_of(tmp_path, speeds=[0.7], mirror=False).poses) == 251 + 250


def test_a_short_action_is_drawn_as_often_as_a_long_one(tmp_path):
    write_bvh(tmp_path / "hop.bvh", 101)
    write_bvh(tmp_path / "walk.bvh", 900)
    windows = windows_of(tmp_path, speeds=[1], mirror=False)
    assert windows.chances[windows.starts < 99].sum() == pytest.approx(0.5)


def test_rotations_and_euler_angles_are_scipys():
    vectors = np.vstack([np.zeros(3), np.random.default_rng(0).normal(size=(20, 3))])
    np.testing.assert_allclose(matrices(vectors), Rotation.from_rotvec(vectors).as_matrix(), atol=1e-12)
    np.testing.assert_allclose(euler_angles(vectors), Rotation.from_rotvec(vectors).as_euler("xyz"), atol=1e-9)


def test_positions_are_the_bvh_librarys_less_the_roots_own_motion(tmp_path):
    bvh = read_bvh(File(write_bvh(tmp_path / "a.bvh", 5)))
    theirs = bvh.parsed.node_positions()
    expected = (theirs - theirs[:, :1]) @ matrices(bvh.clip.rotations[:, 0])
    np.testing.assert_allclose(bvh.skeleton.positions(bvh.clip.rotations), expected, atol=1e-9)


@pytest.mark.slow
def test_a_clip_is_continued_as_bvh_close_to_what_really_follows(cli, served, tmp_path):
    whole, given = write_bvh(tmp_path / "whole.bvh", 150, phase=2), write_bvh(tmp_path / "given.bvh", 100, phase=2)
    result = cli("predict", served / "b", given, "--out", tmp_path / "next.bvh", "--plot", tmp_path / "next.png")
    assert result.status == 0, result.err
    ours, truth = (pybvh.read_bvh_file(file, world_up="+y") for file in (tmp_path / "next.bvh", whole))
    assert (ours.frame_count, ours.joint_names, ours.frame_time) == (150, truth.joint_names, pytest.approx(1 / 120))
    np.testing.assert_allclose(ours.joint_angles[:100], truth.joint_angles[:100], atol=1e-6)
    np.testing.assert_allclose(ours.root_pos, truth.root_pos, atol=1e-5)
    standing = np.abs(truth.joint_angles[99] - truth.joint_angles[100:]).mean()
    assert np.abs(ours.joint_angles - truth.joint_angles)[100:].mean() < standing / 3
    assert "LeftKnee joint" in (tmp_path / "next.bvh").read_text()
    assert (tmp_path / "next.png").stat().st_size > 5000
    [*_, model, last] = cli("evaluate", served / "b", "--data", served / "clips", "--json").json["scores"]
    assert model["metrics"]["position_10"] < last["metrics"]["position_10"] / 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda file: file.write_text(write_bvh(file, 50).read_text().replace("0 -4 1", "0 nan 1")), "finite"),
        (lambda file: write_bvh(file, 9), "at least 10 frames"),
        (lambda file: write_bvh(file, 50, 1 / 100), "resample it to a multiple of 60"),
        (lambda file: file.write_text(write_bvh(file, 50).read_text().replace("0 -4 ", "4 0 ")), "another rest pose"),
        (lambda file: file.write_text(write_bvh(file, 50).read_text()[:-500]), "not a whole BVH file"),
    ],
)
def test_a_clip_that_does_not_fit_is_refused(cli, served, tmp_path, make, message):
    make(tmp_path / "a.bvh")
    result = cli("predict", served / "b", tmp_path / "a.bvh", "--out", tmp_path / "o.bvh")
    assert (result.status, message in result.err, (tmp_path / "o.bvh").exists()) == (2, True, False)


def test_human36m_is_split_by_subject_and_cut_by_the_protocol(tmp_path):
    """On generated files: the real ones may not be redistributed. A frame's values name its take and its row."""
    for subject in ("S1", "S11", "S5"):
        (tmp_path / subject).mkdir()
        for take in (1, 2):
            np.savetxt(
                tmp_path / subject / f"walking_{take}.txt",
                np.tile(1000 * take + np.arange(400)[:, None], 99),
                "%d",
                ",",
            )
    found, rng = read_recordings(tmp_path), np.random.RandomState(1234567890)
    assert [take.part for take in found.takes] == ["train"] * 2 + ["validation"] * 2 + ["test"] * 2
    expected = [1000 * (1 + k % 2) + 2 * (rng.randint(16, 200 - 150) + 49) for k in range(8)]
    assert [-window[9, 0, 0] for _, window in found.test_windows(10, 25)] == expected


@pytest.mark.slow
def test_body_parts_and_mirror_images_follow_the_skeleton():
    assert body_parts(H36M)[:2] == [[0, 1, 2, 3, 4, 5], [0, 6, 7, 8, 9, 10]]
    assert {joint for part in body_parts(H36M) for joint in part} == set(range(32))
    skeleton = read_recordings(real_data("motion/cmu_mocap")).skeleton
    partner, rotations = mirror_partners(skeleton), np.random.default_rng(0).normal(0, 0.3, (38, 3))
    mirrored = skeleton.positions(rotations[partner] * [1, -1, -1])
    np.testing.assert_allclose(mirrored, skeleton.positions(rotations)[partner] * [-1, 1, 1], atol=40)


@pytest.mark.slow
def test_repeating_the_last_frame_gives_the_known_errors():
    known = {
        "basketball": ([26.5, 49.2, 92.9, 112.8, 148.5, 199.5], [0.49, 0.82, 1.40, 1.64, 2.05, 2.83]),
        "jumping": ([24.0, 46.4, 92.0, 113.0, 144.2, 185.5], [0.36, 0.62, 1.48, 1.68, 1.99, 2.03]),
        "running": ([44.7, 84.2, 148.4, 177.3, 222.4, 213.8], [0.56, 0.99, 1.38, 1.46, 1.57, 1.54]),
        "soccer": ([25.4, 49.2, 90.0, 109.4, 142.5, 207.5], [0.27, 0.48, 0.92, 1.10, 1.36, 1.84]),
        "walking": ([20.7, 39.2, 73.0, 88.1, 113.9, 154.9], [0.41, 0.60, 0.83, 0.95, 1.09, 1.34]),
    }
    found = read_recordings(real_data("motion/cmu_mocap"))
    codec, windows = MotionCodec(found.skeleton, found.frame_seconds, 10, 25), list(found.test_windows(10, 25))
    for action, (position, angle) in known.items():
        clips, targets = zip(*((Clip(w[:10]), w[10:]) for name, w in windows if name == action), strict=True)
        errors = list(codec.errors(codec.trivial_outputs(clips, targets), targets).values())
        np.testing.assert_allclose(errors[:6], position, atol=0.051)
        np.testing.assert_allclose(errors[6:], angle, atol=0.0051)
