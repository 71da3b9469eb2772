"""A real Triton server on the loopback interface. `make server` installs it, beside a wheel of graphkiln."""

import http.client
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from graphkiln.runtime import load
from graphkiln.runtime.store.bundle import open_bundle
from graphkiln.runtime.tasks.codec import names_in_answer
from graphkiln.tools.cli import main
from support import RELEASE, ROOT, assert_same_answers, stored_predictions

SERVER = ROOT / "build/server"
needs_the_server = pytest.mark.skipif(not (SERVER / "installed").exists(), reason="run `make server` first")


def server_for(models, port):
    [packages] = SERVER.glob("lib/python*/site-packages")
    home = packages / "pytriton/tritonserver"
    command = [home / "bin/tritonserver", f"--model-repository={models}", f"--backend-directory={home / 'backends'}"]
    command += ["--http-address=127.0.0.1", f"--http-port={port}", "--allow-grpc=false", "--allow-metrics=false"]
    environment = {
        "PATH": f"{SERVER / 'bin'}:/usr/bin:/bin",
        "PYTHONPATH": str(packages),
        "PYTHONHOME": sys.base_prefix,
    }
    return command, environment | {
        "LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR"),
        "GRAPHKILN_CACHE": str(models.parent),
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def call(tmp_path_factory, graph_bundle, decoder_bundle, gin):
    folder = tmp_path_factory.mktemp("triton")
    shutil.copytree(RELEASE / "triton", folder / "models")
    for bundle in (graph_bundle, decoder_bundle, gin):
        assert main(["triton", str(bundle), "--out", str(folder / "models"), "--max-delay-us", "20000"]) == 0
    port = free_port()

    def request(path, items=None):
        body = items and {"inputs": [{"name": "item", "datatype": "BYTES", "shape": [len(items), 1], "data": items}]}
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
            connection.request("POST" if items else "GET", f"/v2/{path}", body and json.dumps(body))
            response = connection.getresponse()
            return response.status, json.loads(response.read() or "{}")

    command, environment = server_for(folder / "models", port)
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            for _ in range(1200):
                assert server.poll() is None, (folder / "log").read_text()
                with suppress(OSError):
                    if request("health/ready")[0] == 200:
                        break
                time.sleep(0.1)
            yield request
        finally:
            server.terminate()


@pytest.mark.slow
@needs_the_server
def test_concurrent_clients_get_predicts_answers_and_a_bad_request_fails_alone(call, bundle):
    opened, model = open_bundle(bundle), f"models/{bundle.stem}"
    items = [case.item for case in opened.cases()[:24]]
    expected, texts = load(bundle).predict(items), [json.dumps(opened.codec.dump_item(item)) for item in items]
    bad = ["{oops", "[1]", '{"num_nodes": 1e99}', '{"llr": [1]}', '{"num_nodes": 99}', ""]
    requests = [texts[k : k + 2] for k in range(0, 24, 2)] + [[texts[0], text] for text in bad]
    order = np.random.default_rng(0).permutation(len(requests)).tolist()
    with ThreadPoolExecutor(8) as pool:
        responses = dict(zip(order, pool.map(lambda k: call(f"{model}/infer", requests[k]), order), strict=True))
    for k, (status, body) in responses.items():
        if k >= 12:
            assert (status, "item 1: " in body["error"]) == (400, True)
            continue
        found = {output["name"]: output["data"] for output in body["outputs"]}
        outputs = np.reshape(found["output"], (2, -1))
        np.testing.assert_allclose(outputs, expected[2 * k : 2 * k + 2], rtol=1e-4, atol=1e-5)
        assert [names_in_answer(opened.codec, x) for x in outputs] == [
            case.names for case in opened.cases()[2 * k : 2 * k + 2]
        ]
        assert list(json.loads(found["answer"][0])) == list(opened.codec.answer(outputs[0]))
    [statistics] = call(f"{model}/stats")[1]["model_stats"]
    assert max(batch["batch_size"] for batch in statistics["batch_stats"]) > 2
    assert call(f"{model}/infer", texts[:1])[0] == 200


@pytest.mark.slow
@needs_the_server
def test_a_modules_own_tensors_are_served(call, gin):
    item = {"labels": [0, 2, 1], "edge_index": [[0, 1], [1, 0]]}
    [answer] = call("models/gin/infer", [json.dumps(item)])[1]["outputs"]
    np.testing.assert_allclose(json.loads(answer["data"][0])["output"], load(gin).predict([item])[0], atol=1e-6)
    status, body = call("models/gin/infer", [json.dumps(item | {"labels": [0]})])
    assert (status, "edge_index[0, 1] is 1" in body["error"]) == (400, True)


@pytest.mark.slow
@needs_the_server
def test_a_repository_that_a_release_wrote_gives_that_releases_answers(call):
    stored = stored_predictions("graph-classification")
    status, body = call(
        "models/stored/infer", (RELEASE / "graph-classification" / stored["input"]).read_text().splitlines()
    )
    assert status == 200, body
    found, expected = {output["name"]: output["data"] for output in body["outputs"]}, stored["answers"]["native-cpu"]
    assert_same_answers([{"id": k} | json.loads(text) for k, text in enumerate(found["answer"])], expected)
    assert_same_answers(found["output"], [logit for answer in expected for logit in answer["logit"].values()])


@pytest.mark.slow
@needs_the_server
def test_the_wheels_base_install_predicts_and_verifies_outside_the_checkout_without_pytorch(
    graph_bundle, graph_file, tmp_path
):
    def run(program, *arguments):
        """With no compiler on the path."""
        clean = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PATH": f"{SERVER}/bin"}
        return subprocess.run(
            [SERVER / "bin" / program, *arguments], cwd=tmp_path, env=clean, capture_output=True, text=True
        )

    assert "No module named 'torch'" in run("python", "-c", "import torch").stderr
    assert (
        run("graphkiln", "verify", graph_bundle, "--require", "native-cpu", "--report", "report.html").returncode == 0
    )
    assert len(run("graphkiln", "predict", graph_bundle, graph_file).stdout.splitlines()) == 41
    assert run("graphkiln", "pack", graph_bundle, "--out", "model.gk").returncode == 0
    assert "40 answers from native-cpu" in run("graphkiln", "predict", "model.gk", graph_file).stderr
    [packages] = SERVER.glob("lib/python*/site-packages")
    assert "manylinux" in next(packages.glob("graphkiln-*.dist-info/WHEEL")).read_text()
    held = (packages / "graphkiln/runtime/_library.abi3.so").read_bytes()
    assert (list(packages.glob("graphkiln/**/*.failed")), b"\xc4\xe2\x78\x49\xc0" in held) == (
        [],
        True,
    )  # AMX's tilerelease.


@pytest.mark.slow
@needs_the_server
@pytest.mark.skipif(np.__version__ < "2", reason="it lends the server this NumPy")
def test_under_numpy_2_the_server_does_not_start_and_gives_the_remedy(decoder_bundle, tmp_path):
    assert main(["triton", str(decoder_bundle), "--out", str(tmp_path / "models"), "--name", "m"]) == 0
    for folder in Path(np.__file__).parent.parent.glob("numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    script = tmp_path / "models/m/1/model.py"
    script.write_text(f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{script.read_text()}")
    command, environment = server_for(tmp_path / "models", free_port())
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode and "pip install 'numpy<2'" in done.stderr + done.stdout


@pytest.mark.slow
def test_the_servers_log_says_what_the_command_line_would(cli, shipped_decoder, tmp_path, monkeypatch):
    server = mock.MagicMock()
    server.Tensor.from_dlpack = lambda name, capsule: mock.Mock(as_numpy=np.arange(3.0).copy)
    server.get_input_tensor_by_name = lambda request, name: mock.Mock(as_numpy=request.copy)
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", server)
    assert cli("triton", shipped_decoder, "--out", tmp_path, "--name", "m").status == 0
    served = runpy.run_path(str(ROOT / "tools/triton/served.py"))["Served"]()
    config = {"parameters": {key: {"string_value": ""} for key in ("precision", "threads")}}
    config["parameters"]["backend"] = {"string_value": "native-cpu"}
    served.initialize({"model_config": json.dumps(config), "model_repository": tmp_path / "m", "model_version": "1"})
    served.execute([np.array([json.dumps({"llr": [1, *[-1] * 95]}).encode()], object)])
    assert "hard decisions" in server.Logger.log_warn.call_args.args[0]


def test_no_text_of_the_users_reaches_the_configuration(cli, decoder_bundle, tmp_path):
    flags = "triton", decoder_bundle, "--out", tmp_path
    for hostile in (["--name", "../up"], ["--name", 'a" b'], ["--backend", 'auto" }'], ["--precision", '"']):
        assert cli(*flags, *hostile).status == 2
    assert not list(tmp_path.iterdir())
    assert [cli(*flags, *force).status for force in ([], [], ["--force"])] == [0, 2, 0]
